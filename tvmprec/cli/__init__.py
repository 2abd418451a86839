"""The command line. It parses and prints; the work is done by the public functions."""

import os
import signal
import sys
import warnings
from collections.abc import Sequence

from ..support.errors import Error
from ..support.ranks import ReportedByFirstRank, together
from .arguments import parser


def _terminate(number: int, _: object) -> None:
    """Unwinding removes the temporary files and gives the terminal its cursor back."""
    sys.exit(128 + number)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    handler = signal.signal(signal.SIGTERM, _terminate)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"tvmprec: {message}", file=sys.stderr
            )
            if arguments.shares_work:
                together(lambda: arguments.command(arguments), argv or sys.argv[1:])
            else:
                arguments.command(arguments)
            sys.stdout.flush()
    except ReportedByFirstRank:
        return 1
    except Error as error:
        print(f"tvmprec: {error}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        print(
            f"tvmprec: This needs the module {error.name!r}, which is not installed. "
            "Install tvmprec with its dependencies, or do this on a machine that has them.",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        print("tvmprec: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As with `| head`. Python would otherwise complain as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, MemoryError) as error:  # Such as a full disk.
        print(f"tvmprec: {str(error) or 'Out of memory.'}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, handler)
    return 0
