"""What `tune` gains, in a race of the libraries from before and after, and how fast it works."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np

import tvmprec
from tvmprec.tuning import lookup
from tvmprec.tuning.records import read_records

from .workloads import Feed, parser, prepare, print_heads, print_row

_RACE_SECONDS = 12
_SETTLE_SECONDS = 0.001  # Lets the other library's threads go to sleep.


def paired(before: Path, after: Path, feed: Feed, threads: int) -> tuple[float, float]:
    """The first's seconds, and the median ratio. They take turns run by run: gains can be small."""
    models, times = [tvmprec.load(path, threads) for path in (before, after)], []
    end = time.monotonic() + _RACE_SECONDS
    while time.monotonic() < end:
        for model in models:
            time.sleep(_SETTLE_SECONDS)
            start = time.perf_counter()
            model.run(feed)
            times.append(time.perf_counter() - start)
    first, second = np.reshape(times, (-1, 2)).T
    return float(np.median(first)), float(np.median(first / second))


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--precision", default="fp32")
    options.add_argument("--minutes", type=float, default=5)
    options.add_argument("--logs", type=Path, help="keep the logs here")
    arguments = options.parse_args()
    precision, threads = arguments.precision, arguments.threads
    lookup.SHIPPED = Path(os.devnull)  # As for a model that the shipped logs do not cover.
    print_heads(
        *("Model", "Precision", "Minutes", "Trials a minute", "First trial, s"),
        *("Before, ms", "Speed-up", "By `tune`"),
    )
    for workload in prepare(arguments):
        with tempfile.TemporaryDirectory() as scratch:
            folder, given = Path(scratch), workload.options(precision)
            logs = arguments.logs or folder
            first = tvmprec.compile(workload.model, folder / "before.so", threads=threads, **given)
            # The plan spares tuning the calibration.
            given = {"plan": first.plan, "shapes": workload.shapes, "threads": threads}
            start = time.time()
            tuning = tvmprec.tune(workload.model, logs, arguments.minutes, **given)
            minutes = (time.time() - start) / 60
            wait = min(x.time for x in read_records(tuning.log) if x.time > start) - start
            tvmprec.compile(workload.model, folder / "after.so", logs=logs, **given)
            feed = workload.feeds("eval", workload.batch)[0]
            before, speedup = paired(folder / "before.so", folder / "after.so", feed, threads)
        print_row(
            workload.name, precision, f"{minutes:.2f}", f"{tuning.trials / minutes:.0f}",
            f"{wait:.0f}", f"{before * 1e3:.2f}", f"{speedup:.3f}",
            f"{tuning.before / tuning.after:.3f}",
        )  # fmt: skip


if __name__ == "__main__":
    main()
