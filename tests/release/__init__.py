"""What users of release 0.1.0 (commit 93368b2) rely on. Only the public interface is used here.

A failure means that the code broke them: the files in `stored` are never made anew to pass a test.
The tests also pass with the release itself. From a checkout of it, with this repository at REPO:

    PYTHONPATH=.:REPO python -m pytest -o pythonpath= --import-mode=append REPO/tests/release
"""

import pytest

pytest.register_assert_rewrite("tests.release.common")
