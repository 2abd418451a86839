"""A pytest plugin with the checks that hold in every test."""

import pytest

from tvmprec.support.errors import InternalError


@pytest.fixture(autouse=True, scope="session")
def verify_after_every_pass():
    from tvmprec.ir.passes import watching  # Not at the top: xdist's controller needs no TVM.
    from tvmprec.ir.verifier import verify

    with watching(verify):
        yield


@pytest.fixture(autouse=True)
def a_bug_is_no_refusal(request):
    """`pytest.raises(tvmprec.Error)` would accept an InternalError."""
    raised = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InternalError, "__init__", lambda _, text: raised.append(text))
        yield
    assert bool(raised) == bool(request.node.get_closest_marker("internal_error")), raised
