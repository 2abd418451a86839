"""Small ONNX models, and their results from our library and from ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

import tvmprec

# Relative L2 error of a layer or two against fp32.
TOLERANCE = {"fp32": 2e-6, "bf16": 8e-3, "fp16": 1e-3, "int8": 3e-2}


def model(text, opset=17, **constants):
    """From ONNX's text form. Floats among the constants become float32."""
    graph = parser.parse_graph(text)
    for name, value in constants.items():
        array = np.asarray(value)
        array = array.astype("float32") if array.dtype.kind == "f" else array
        graph.initializer.append(numpy_helper.from_array(array, name))
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])


def dims(shape):
    return ",".join(map(str, shape))


def weights(*shape, seed=0):
    """Of a Conv, or of a MatMul if there are two axes. They keep the variance of their input."""
    fan_in = shape[0] if len(shape) <= 2 else np.prod(shape[1:])
    return np.random.default_rng([seed, *shape]).normal(size=shape) / np.sqrt(fan_in)


def random_samples(onnx_model, count=4, seed=1):
    rng, constants = np.random.default_rng(seed), {t.name for t in onnx_model.graph.initializer}

    def draw(value):
        tensor = value.type.tensor_type
        shape = [dim.dim_value for dim in tensor.shape.dim]
        return np.asarray(rng.normal(size=shape), helper.tensor_dtype_to_np_dtype(tensor.elem_type))

    inputs = [value for value in onnx_model.graph.input if value.name not in constants]
    return [{value.name: draw(value) for value in inputs} for _ in range(count)]


def reference(onnx_model, samples):
    """Each output from ONNX Runtime, stacked over the samples."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = (
        onnx_model.SerializeToString() if isinstance(onnx_model, onnx.ModelProto) else onnx_model
    )
    session = onnxruntime.InferenceSession(source, options)
    return _stacked(session.run(None, sample) for sample in samples)


def results(library, samples, threads=2):
    with tvmprec.load(library, threads=threads) as loaded:
        return _stacked(loaded.run(sample).values() for sample in samples)


def _stacked(runs):
    return [np.stack(output) for output in zip(*runs, strict=True)]


def relative_error(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    got, want = got.astype("float64"), want.astype("float64")
    return np.linalg.norm(got - want) / (np.linalg.norm(want) or 1)


def check(onnx_model, folder, precision="fp32", samples=None, tolerance=None, **options):
    """Compiles, calibrating on the samples, and compares with ONNX Runtime. Gives the report."""
    samples = samples or random_samples(onnx_model)
    options.setdefault("calibration", samples)
    report = tvmprec.compile(onnx_model, folder / "model.so", precision=precision, **options)
    pairs = zip(results(report.library, samples), reference(onnx_model, samples), strict=True)
    for got, want in pairs:
        assert relative_error(got, want) <= (tolerance or TOLERANCE[precision])
    return report
