"""Time to the first result and peak memory, each in a new process; then idle and excess threads."""

import compileall
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tvmprec

from .engines import open_engine
from .peers import peers
from .race import latencies
from .workloads import Workload, parser, prepare, print_heads, print_row

_REPEATS = 5
_FIRST_RESULT = """
import json, re, sys, time
import numpy
from benchmarks.engines import open_engine

engine, path, sample, threads = sys.argv[1:]
feed = dict(numpy.load(sample))
start = time.perf_counter()
open_engine(engine, path, {name: x.shape for name, x in feed.items()}, int(threads))(feed)
seconds = time.perf_counter() - start
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(json.dumps([seconds * 1e3, int(peak) * 1024 / 1e6]))
"""


def first_result(engine: str, path: Path, sample: Path, threads: int) -> list[float]:
    """Medians of ms and MB. The time includes importing the engine, but not Python or NumPy."""
    command = [sys.executable, "-c", _FIRST_RESULT, engine, str(path), str(sample), str(threads)]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(_REPEATS)]
    return list(map(statistics.median, zip(*runs, strict=True)))


def thread_costs(workload: Workload, library: Path, threads: int) -> str:
    feed = workload.feeds("eval", workload.batch)[0]
    engines = {str(n): open_engine("tvmprec", str(library), {}, n) for n in (threads, 64)}
    times = latencies(engines, feed, 3)
    time.sleep(0.1)
    start = time.process_time()
    time.sleep(1)
    idle = time.process_time() - start
    return (
        f"{workload.name}: 64 threads take "
        f"{times['64'] / times[str(threads)]:.2f} times as long as "
        f"{threads}, and two idle handles use {idle * 1e3:.2f} ms of CPU a second."
    )


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    arguments = options.parse_args()
    workloads = prepare(arguments)
    # As pip does when it installs. An editable install may never have been compiled.
    compileall.compile_dir(Path(tvmprec.__file__).parent, quiet=1)
    print_heads(
        "Model", "Precision", "ms", "Quickest peer's ms", "Ratio", "MB", "Smallest peer's MB"
    )
    with tempfile.TemporaryDirectory() as folder:
        library, sample = Path(folder) / "model.so", Path(folder) / "sample.npz"
        for workload in workloads:
            np.savez(sample, allow_pickle=False, **workload.feeds("eval", workload.batch)[0])
            for precision in arguments.precisions:
                workload.compile(precision, library)
                field = {"tvmprec": library, **peers(workload, precision)}
                (ms, mb), *others = (
                    first_result(*pair, sample, arguments.threads) for pair in field.items()
                )
                peer_ms, peer_mb = np.min(others, 0)
                print_row(
                    workload.name,
                    precision,
                    f"{ms:.0f}",
                    f"{peer_ms:.0f}",
                    f"{peer_ms / ms:.1f}",
                    f"{mb:.0f}",
                    f"{peer_mb:.0f}",
                )
        print(f"\n{thread_costs(workloads[-1], library, arguments.threads)}")


if __name__ == "__main__":
    main()
