"""What `tune` gains, in a race of the libraries from before and after, and how fast it works."""

import os
import tempfile
import time
from pathlib import Path

import tvmprec
from tvmprec.tuning import lookup
from tvmprec.tuning.records import read_records

from .engines import open_engine
from .race import latencies
from .workloads import parser, prepare, print_heads, print_row


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--precision", default="fp32")
    options.add_argument("--minutes", type=float, default=5)
    options.add_argument("--rounds", type=int, default=15)
    options.add_argument("--logs", type=Path, help="keep the logs here")
    arguments = options.parse_args()
    precision, threads = arguments.precision, arguments.threads
    lookup.SHIPPED = Path(os.devnull)  # As for a model that the shipped logs do not cover.
    print_heads(
        *("Model", "Precision", "Minutes", "Trials a minute", "First trial, s"),
        *("Before, ms", "After, ms", "Speed-up", "By `tune`"),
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
            engines = {
                name: open_engine("tvmprec", str(folder / f"{name}.so"), {}, threads)
                for name in ("before", "after")
            }
        feed = workload.feeds("eval", workload.batch)[0]
        before, after = latencies(engines, feed, arguments.rounds).values()
        print_row(
            workload.name, precision, f"{minutes:.2f}", f"{tuning.trials / minutes:.0f}",
            f"{wait:.0f}", f"{before:.2f}", f"{after:.2f}", f"{before / after:.3f}",
            f"{tuning.before / tuning.after:.3f}",
        )  # fmt: skip


if __name__ == "__main__":
    main()
