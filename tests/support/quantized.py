"""Models quantized by ONNX Runtime's tools, and their results with no saturating arithmetic."""

import logging

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

TYPES = {"uint8": QuantType.QUInt8, "int8": QuantType.QInt8}


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self._samples = iter(samples)

    def get_next(self):
        return next(self._samples, None)


def quantize(
    model, samples, folder, form, activations="uint8", weights="int8", per_channel=False, **extra
):
    """`form` is QDQ, QOperator or dynamic. Nodes are named after their first output."""
    model, source, path = (
        onnx.ModelProto.FromString(model.SerializeToString()),
        folder / "float.onnx",
        folder / "quantized.onnx",
    )
    for node in model.graph.node:
        node.name = node.name or node.output[0]
    onnx.save(model, source)
    options = {"weight_type": TYPES[weights], "per_channel": per_channel, "extra_options": extra}
    logging.disable(logging.WARNING)
    try:
        if form == "dynamic":
            quantization.quantize_dynamic(source, path, **options)
        else:
            options |= {"quant_format": QuantFormat[form], "activation_type": TYPES[activations]}
            quantization.quantize_static(source, path, _Reader(samples), **options)
    finally:
        logging.disable(logging.NOTSET)
    return onnx.load(path)


def exact_reference(model, samples):
    """Without VNNI, ONNX Runtime's products of uint8 and int8 saturate, so it gets uint8."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(_with_unsigned_weights(model), options)
    runs = [session.run(None, sample) for sample in samples]
    return [np.stack(output) for output in zip(*runs, strict=True)]


# Where each operator has its operand's zero point, its weights and theirs.
_PRODUCTS = {"QLinearConv": (2, 3, 5), "QLinearMatMul": (2, 3, 5), "QGemm": (2, 3, 5)}
_PRODUCTS |= {"MatMulInteger": (2, 1, 3), "ConvInteger": (2, 1, 3)}


def _with_unsigned_weights(original):
    model = onnx.ModelProto.FromString(original.SerializeToString())
    arrays = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}

    def is_signed(node, at):
        return (
            at < len(node.input)
            and node.input[at] in arrays
            and arrays[node.input[at]].dtype == "int8"
        )

    for number, node in enumerate(model.graph.node):
        zero_point, *places = _PRODUCTS.get(node.op_type, (0, 0))
        if (
            node.op_type in _PRODUCTS
            and not is_signed(node, zero_point)
            and all(is_signed(node, at) for at in places)
        ):
            for at in places:
                unsigned = (arrays[node.input[at]].astype("int16") + 128).astype("uint8")
                node.input[at] = f"unsigned {number} {at}"
                model.graph.initializer.append(
                    onnx.numpy_helper.from_array(np.asarray(unsigned), node.input[at])
                )
    return model.SerializeToString()
