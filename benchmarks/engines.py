"""Opens a model in each engine. Each imports only its own package, so that start-up is fair."""

import os
from collections.abc import Callable

import numpy as np

Engine = Callable[[dict[str, np.ndarray]], np.ndarray]
Shapes = dict[str, tuple[int, ...]]

os.environ["NNCF_CI"] = os.environ["CI"] = "true"  # Turns OpenVINO's telemetry off.


def open_engine(engine: str, path: str, shapes: Shapes, threads: int) -> Engine:
    """`engine` is tvmprec, onnxruntime, or another with its float type, as in openvino+bf16."""
    if engine == "tvmprec":
        import tvmprec

        model = tvmprec.load(path, threads)
        return lambda feed: next(iter(model.run(feed).values()))
    if engine == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = onnxruntime.InferenceSession(path, options)
        return lambda feed: session.run(None, feed)[0]
    if engine.startswith("ncnn"):
        return _ncnn(path, engine.endswith("bf16"), threads)
    import openvino

    core = openvino.Core()
    graph = core.read_model(path)
    if shapes:
        graph.reshape({name: list(shape) for name, shape in shapes.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": engine.partition("+")[2],
        "ENABLE_CPU_PINNING": False,  # That would also pin the other engines' main thread.
    }
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True)[0]


def _ncnn(path: str, in_bf16: bool, threads: int) -> Engine:
    """For one image in and one tensor out."""
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_bf16_storage = threads, in_bf16
    net.opt.use_fp16_storage = net.opt.use_fp16_packed = net.opt.use_fp16_arithmetic = False
    net.load_param(path)
    net.load_model(path.removesuffix(".param") + ".bin")

    def run(feed: dict[str, np.ndarray]) -> np.ndarray:
        (images,), extractor = feed.values(), net.create_extractor()
        extractor.input("in0", ncnn.Mat(images[0]).clone())
        return np.array(extractor.extract("out0")[1])[None]

    return run
