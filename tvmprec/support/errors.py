"""Refusals, and help with wording them."""

from collections.abc import Iterable, Sequence


class Error(Exception):
    """A refusal. Its message names the node, input or file and says what to do."""

    __module__ = "tvmprec"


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
