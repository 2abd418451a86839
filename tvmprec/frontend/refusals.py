"""Why a node is refused. The importer names the node."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..support.errors import Error, error_text


class Unsupported(Error):
    """A form of an operator that has no correct converter."""

    way_out = "Export the model without that"


class Misfit(Unsupported):
    """One that no engine could run on inputs of these shapes."""


class RunTimeLength(Unsupported):
    """A size that no shape settles, where every size must be fixed."""

    way_out = (
        "Compile it for a CPU, export it with a fixed length, or cut it before that node with "
        "--tensor"
    )


class TooLarge(Unsupported):
    way_out = "Narrow the ranges, or lower max_length"


class Invalid(Error):
    """A node that ONNX does not allow, or whose inputs do not fit it."""


@contextmanager
def judged_by_onnx() -> Iterator[None]:
    """Around ONNX's own checker or evaluator, which reject a node with errors of any type."""
    try:
        yield
    except Exception as cause:
        raise Invalid(error_text(cause).rstrip(".")) from cause
