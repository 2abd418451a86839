"""Refusals, and help with wording them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

_LONGEST_TEXT = 300


class Error(Exception):
    """A refusal. Its message names the node, input or file and says what to do."""

    __module__ = "tvmprec"


class InternalError(Error):
    """A bug in tvmprec, not a fault of the model. `__cause__` is what went wrong."""


@contextmanager
def as_internal_error(doing: str) -> Iterator[None]:
    """Refusals pass. Any other failure of our own code is reported as a bug, as `doing` names."""
    try:
        yield
    except (Error, MemoryError, OSError, Warning):
        raise
    except Exception as cause:
        raise InternalError(
            f"tvmprec failed while {doing} ({type(cause).__name__}: {error_text(cause)}). "
            "This is a bug in tvmprec, not a fault of the model. Please report it."
        ) from cause


def error_text(cause: BaseException) -> str:
    """What another library said, on one short line."""
    return " ".join(str(cause).split())[:_LONGEST_TEXT] or type(cause).__name__


def quoted(names: Iterable[object], most: int = 8) -> str:
    texts = [repr(name) for name in names]
    more = f" and {len(texts) - most} more" if len(texts) > most else ""
    return (", ".join(texts[:most]) or "nothing") + more


def nearest(name: object, valid: Iterable[str]) -> str:
    """The valid names that a mistyped one may have meant."""
    import difflib  # Not at the top, where it would delay every `load`.

    return quoted(difflib.get_close_matches(str(name), list(valid), n=3, cutoff=0))


def shape_text(shape: Sequence[object]) -> str:
    return "x".join(map(str, shape)) or "scalar"
