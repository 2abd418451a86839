"""Refusals, and help with wording them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

_LONGEST_TEXT = 300
_LONGEST_WORD, _LONGEST_MESSAGE, _MOST_LINES = 240, 1000, 4


class Error(Exception):
    """A refusal. Its message names the node, input or file and says what to do."""

    __module__ = "tvmprec"

    def __str__(self) -> str:
        return brief(super().__str__())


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


def brief(message: str) -> str:
    """A few printable lines, whatever was quoted. The ends hold the cause and the advice."""
    if message.count("\n") >= _MOST_LINES:
        message = " ".join(message.split())
    message = re.sub(r"\S+", lambda word: _cut(word[0], _LONGEST_WORD), message)
    printable = (c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in message)
    return _cut("".join(printable), _LONGEST_MESSAGE)


def _cut(text: str, most: int) -> str:
    kept = most - len("...")
    return text if len(text) <= most else f"{text[: kept - most // 3]}...{text[-(most // 3) :]}"


def error_text(cause: BaseException) -> str:
    """What another library said, on one short line."""
    return " ".join(str(cause).split())[:_LONGEST_TEXT] or type(cause).__name__


def quoted(names: Iterable[object], most: int = 8) -> str:
    texts = [_cut(repr(name), _LONGEST_WORD) for name in names]
    more = f" and {len(texts) - most} more" if len(texts) > most else ""
    return (", ".join(texts[:most]) or "nothing") + more


def nearest(name: object, valid: Iterable[str]) -> str:
    """The valid names that a mistyped one may have meant."""
    import difflib  # Not at the top, where it would delay every `load`.

    return quoted(difflib.get_close_matches(str(name), list(valid), n=3, cutoff=0))


def shape_text(shape: Sequence[object]) -> str:
    return "x".join(map(str, shape)) or "scalar"
