"""What ranges cost at the usual shape, against a library for only that shape."""

import tempfile
import time
from pathlib import Path

import onnx

import tvmprec
from tvmprec import Dim

from .engines import open_engine
from .race import latencies
from .workloads import Workload, parser, prepare, print_heads, print_row, processor


def with_free_axes(workload: Workload) -> tuple[onnx.ModelProto, dict[str, list[int | Dim]]]:
    """The batch varies, and so do a text's length and an image's sides."""
    model, shapes = onnx.load(workload.model), {}
    for port in model.graph.input:
        shape = workload.shapes[port.name]
        ranges = {0: Dim(1, max(16, shape[0]), shape[0])}
        if len(shape) == 2:
            ranges[1] = Dim(1, 512, shape[1])
        else:
            ranges |= {axis: Dim(32, 2 * shape[axis], shape[axis]) for axis in (2, 3)}
        for axis in ranges:
            port.type.tensor_type.shape.dim[axis].dim_param = f"axis{axis}"
        shapes[port.name] = [ranges.get(axis, n) for axis, n in enumerate(shape)]
    return model, shapes


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    options.add_argument("--rounds", type=int, default=11)
    options.set_defaults(names=["resnet50", "mobilenetv2", "minilm"])
    arguments = options.parse_args()
    print(f"{processor()}, threads: {arguments.threads}", end="\n\n")
    print_heads(
        "Model",
        "Precision",
        "Fixed, ms",
        "Ranges, ms",
        "Ratio",
        "Compile, s",
        "With ranges, s",
        "Ratio",
    )
    for workload in prepare(arguments):
        model, ranges = with_free_axes(workload)
        for precision in arguments.precisions:
            engines, seconds = {}, {}
            for name, shapes in (("fixed", workload.shapes), ("ranges", ranges)):
                with tempfile.TemporaryDirectory() as folder:
                    library, start = Path(folder, "model.so"), time.perf_counter()
                    settings = workload.options(precision)
                    settings["shapes"] = shapes
                    tvmprec.compile(model, library, **settings, cache=False)
                    seconds[name] = time.perf_counter() - start
                    engines[name] = open_engine("tvmprec", str(library), {}, arguments.threads)
            times = latencies(engines, workload.feeds("eval", workload.batch)[0], arguments.rounds)
            cells = (
                f"{x:.{digits}f}"
                for pair, places in ((times, 2), (seconds, 0))
                for x, digits in (
                    (pair["fixed"], places),
                    (pair["ranges"], places),
                    (pair["ranges"] / pair["fixed"], 2),
                )
            )
            print_row(workload.name, precision, *cells)


if __name__ == "__main__":
    main()
