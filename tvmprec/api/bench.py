"""`bench`: how long a library takes on this machine."""

import math

from ..calibration.timing import Timing, time_library
from ..data.samples import Data
from ..support.errors import Error
from ..support.files import PathLike


def bench(
    library: PathLike,
    *,
    threads: int = 0,
    seconds: float = 1.0,
    inputs: Data | None = None,
    peaks: bool = False,
) -> Timing:
    """Runs the first sample of `inputs`, or else made-up values, for about `seconds`."""
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise Error(f"Cannot run for {seconds!r} seconds. Give a positive time.")
    return time_library(library, threads, seconds, inputs, peaks)
