"""CPU time of compiling an int8 plan with one changed override, each time in a new process.

The times count zig's, and leave out the import of TVM.
"""

import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs

import tvmprec

from .workloads import Workload, parser, prepare, print_heads, print_row

_REPEATS = 5


def compile_once(model: str, library: str, options: dict) -> float:
    importlib.import_module("tvm.relax")
    start = _cpu_seconds()
    tvmprec.compile(model, library, **options)
    return _cpu_seconds() - start


def _cpu_seconds() -> float:
    usage = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(x.ru_utime + x.ru_stime for x in usage)


def measure(workload: Workload, folder: Path) -> list[float]:
    """Medians with an empty cache, and with one that holds the kernels of the unchanged plan."""
    library, plan = folder / "model.so", folder / "plan.json"
    report = tvmprec.compile(workload.model, library, cache=False, **workload.options("int8"))
    report.plan.save(plan)
    products = [x.name for x in report.layers if x.precision == "int8" and x.operations]

    def seconds(cache: Path, overrides: dict[str, str]) -> float:
        options = {"plan": str(plan), "shapes": workload.shapes, "overrides": overrides}
        case = str(workload.model), str(library), options
        script = f"from benchmarks.recompile import compile_once; print(compile_once{case!r})"
        # zig's own cache stays where it is, and warm.
        environment = {"ZIG_GLOBAL_CACHE_DIR": platformdirs.user_cache_dir("zig"), **os.environ}
        environment["XDG_CACHE_HOME"] = str(cache)
        return json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))

    pairs = []
    for turn in range(_REPEATS):
        cache, layer = folder / f"cache{turn}", products[turn * len(products) // _REPEATS]
        pairs.append((seconds(cache, {}), seconds(cache, {layer: "fp32"})))
    return list(map(statistics.median, zip(*pairs, strict=True)))


def main() -> None:
    workloads = prepare(parser(__doc__).parse_args())
    print_heads("Model", "Empty cache, s", "One changed override, s")
    for workload in workloads:
        with tempfile.TemporaryDirectory() as folder:
            print_row(workload.name, *(f"{x:.1f}" for x in measure(workload, Path(folder))))


if __name__ == "__main__":
    main()
