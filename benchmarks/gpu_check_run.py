"""Checks this bundle's libraries on the first GPU, and times them beside any peer that is here.

Every time is from inputs in host memory to outputs in host memory.
"""

import argparse
import importlib.util
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tvmprec
from tvmprec.runtime.gpu import visible_gpu

Feed = dict[str, np.ndarray]
Run = Callable[[], np.ndarray]

_FEWEST_RUNS = 3


def relative_error(got: Any, wanted: Any) -> float:
    return float(np.linalg.norm(got.astype("float64") - wanted) / np.linalg.norm(wanted))


def timed(run: Run, seconds: float) -> tuple[np.ndarray, float, bool]:
    """The result, the median time, and whether every run gave the same bits."""
    first, times, is_steady, end = run(), list[float](), True, time.perf_counter() + seconds
    while len(times) < _FEWEST_RUNS or time.perf_counter() < end:
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
        is_steady &= result.tobytes() == first.tobytes()
    return first, float(np.median(times)), is_steady


def torch_forward(nodes: list[Any], values: dict[str, Any]) -> Any:
    import torch
    from torch.nn import functional as f

    operators: dict[str, Callable[..., Any]] = {
        "Add": torch.add,
        "Concat": lambda *parts, axis: torch.cat(parts, axis),
        "Conv": lambda x, w, b, pads, strides, group: f.conv2d(x, w, b, strides, pads[0], 1, group),
        "Flatten": lambda x: x.flatten(1),
        "Gather": lambda table, indices: f.embedding(indices, table),
        "Gelu": f.gelu,
        "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
        "LayerNormalization": lambda x, gain, bias: f.layer_norm(x, gain.shape, gain, bias),
        "MatMul": torch.matmul,
        "MaxPool": lambda x, kernel_shape, strides, pads: f.max_pool2d(
            x, kernel_shape, strides, pads[0]
        ),
        "Mul": torch.mul,
        "Relu": f.relu,
        "Reshape": torch.reshape,
        "Softmax": lambda x: x.softmax(-1),
        "Transpose": lambda x, perm: x.permute(perm),
    }
    for kind, inputs, output, attributes in nodes:
        values[output] = operators[kind](*(values[name] for name in inputs), **attributes)
    return values[output]


def torch_run(nodes: list[Any], arrays: Feed, feed: Feed, dtype_name: str) -> Run:
    """Channels last, with cuDNN's best algorithms, replayed as a CUDA graph."""
    import torch

    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    values: dict[str, Any] = {}
    for name, array in arrays.items():
        if array.dtype.kind != "f":
            values[name] = torch.from_numpy(array).cuda() if name in feed else array.tolist()
            continue
        layout = torch.channels_last if array.ndim == 4 else torch.contiguous_format
        values[name] = torch.tensor(array).to(
            "cuda", getattr(torch, dtype_name), memory_format=layout
        )
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch_forward(nodes, values)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = torch_forward(nodes, values).float()

    def run() -> np.ndarray:
        for name, array in feed.items():
            values[name].copy_(torch.from_numpy(array))
        graph.replay()
        return np.asarray(result.cpu().numpy())

    return run


def onnxruntime_run(model: Path, feed: Feed) -> Run:
    import onnxruntime

    provider = "CUDAExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise RuntimeError("this build has no CUDA provider")
    session = onnxruntime.InferenceSession(str(model), providers=[provider])
    if session.get_providers()[0] != provider:
        raise RuntimeError("its CUDA provider did not start")
    return lambda: session.run(None, feed)[0]


def peers(
    model: Path, nodes: list[Any], arrays: Feed, feed: Feed
) -> Iterator[tuple[str, Callable[[], Run]]]:
    if importlib.util.find_spec("torch"):
        yield "PyTorch fp32", lambda: torch_run(nodes, arrays, feed, "float32")
        yield "PyTorch fp16", lambda: torch_run(nodes, arrays, feed, "float16")
    if importlib.util.find_spec("onnxruntime"):
        yield "ONNX Runtime fp32", lambda: onnxruntime_run(model, feed)


def check(
    library: Path, feed: Feed, wanted: np.ndarray, limit: float, arguments: argparse.Namespace
) -> tuple[str, list[str]]:
    """The table's figures, and what went wrong."""
    with tvmprec.load(library) as model:
        got, seconds, is_steady = timed(
            lambda: next(iter(model.run(feed).values())), arguments.seconds
        )
        error, layers = relative_error(got, wanted), model.layer_seconds()
        faults = [f"its error exceeds {limit:.1e}"] * (not error <= limit)
        faults += ["runs differ"] * (not is_steady)
        faults += ["its layers were not timed"] * (min(layers) < 0 or not sum(layers))
        if arguments.profile:
            for layer, taken, peak in zip(model.layers, layers, model.layer_peaks(), strict=True):
                share = f"{layer.operations / taken / peak:4.0%} of peak" if peak * taken else ""
                print(f"    {taken * 1e6:7.1f} us  {layer.name:22}{layer.kernel:48}{share}")
        if indices := {name: x + 10**9 for name, x in feed.items() if x.dtype.kind == "i"}:
            try:
                model.run(feed | indices)
                faults.append("it took an index that is out of range")
            except tvmprec.Error as refusal:
                faults += [str(refusal)] * ("out of range" not in str(refusal))
    return f"{error:9.1e}{seconds * 1e6:10.0f}", faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each timing")
    parser.add_argument("--profile", action="store_true", help="show each layer's time")
    arguments, folder = parser.parse_args(), Path(__file__).parent
    manifest, gpu = json.loads((folder / "manifest.json").read_text()), visible_gpu()
    if gpu is None:
        raise SystemExit(
            "There is no NVIDIA driver for CUDA 12 or later, or no GPU. Check nvidia-smi."
        )
    target = max((x for x in manifest["targets"] if gpu.runs(int(x[-2:]))), default=None)
    if target is None:
        raise SystemExit(f"None of {', '.join(manifest['targets'])} runs on {gpu.name}.")
    print(f"{gpu.name}, {target}\n{'model':10}{'engine':20}{'error':>9}{'us':>10}")
    failures = 0
    for name, entry in manifest["models"].items():
        arrays = dict(np.load(folder / f"{name}.npz"))
        wanted, feed = arrays.pop("wanted"), {key: arrays[key] for key in entry["inputs"]}
        for precision, limit in entry["limits"].items():
            library = folder / f"{name}-{precision}-{target}.so"
            try:
                figures, faults = check(library, feed, wanted, limit, arguments)
            except tvmprec.Error as error:
                figures, faults = "", [str(error)]
            verdict = f"FAILED: {'; '.join(faults)}" if faults else "ok"
            print(f"{name:10}{'tvmprec ' + precision:20}{figures}  {verdict}", flush=True)
            failures += bool(faults)
        for peer, start in peers(folder / f"{name}.onnx", entry["nodes"], arrays, feed):
            try:
                got, seconds, _ = timed(start(), arguments.seconds)
                print(f"{name:10}{peer:20}{relative_error(got, wanted):9.1e}{seconds * 1e6:10.0f}")
            except Exception as error:  # A peer's trouble is not this check's failure.
                print(f"{name:10}{peer:20}  skipped: {' '.join(str(error).split())[:100]}")
    if failures:
        raise SystemExit(f"{failures} libraries failed.")
    print("All libraries passed.")


if __name__ == "__main__":
    main()
