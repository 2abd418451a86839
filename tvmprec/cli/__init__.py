"""The command line. It parses and prints; the work is done by the public functions."""

import os
import sys
import warnings
from collections.abc import Sequence

from ..errors import Error
from .arguments import parser

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"tvmprec: {message}", file=sys.stderr
            )
            arguments.command(arguments)
            sys.stdout.flush()
    except Error as error:
        print(f"tvmprec: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("tvmprec: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:  # As with `| head`. Python would otherwise complain as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
