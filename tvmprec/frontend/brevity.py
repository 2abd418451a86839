"""Keeps refusals to a few lines, whatever names, shapes and attributes a model file holds."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ..support.errors import Error

_LONGEST_PART, _LONGEST_MESSAGE = 200, 900
# A name in quotes, a list, or a word.
_PART = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*")|\[[^][]*\]|[^\s'"[]+""")


def _elided(text: str, most: int) -> str:
    """The end stays, since it tells names apart and holds a message's way out."""
    return text if len(text) <= most else f"{text[: most // 2]}...{text[3 - most // 2 :]}"


def brief(message: str) -> str:
    parts = _PART.sub(lambda part: _elided(part[0], _LONGEST_PART), message)
    return _elided(" ".join(parts.splitlines()), _LONGEST_MESSAGE)


@contextmanager
def refusing_briefly() -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.args = (brief(str(error)),)
        raise
