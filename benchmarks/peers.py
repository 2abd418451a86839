"""What each peer runs in each precision, quantized as its own guide advises."""

import logging
import subprocess
import sys
from pathlib import Path

import onnx

from .workloads import Feed, Workload

_PER_CHANNEL_OPSET = 13


def peers(workload: Workload, precision: str, is_ragged: bool = False) -> dict[str, Path]:
    """Each engine's name, and the file that it opens. bf16 must beat the peers' fp32 too."""
    # Without the instruction, OpenVINO emulates bf16 or ignores the request.
    has_bf16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    openvino = ["openvino+f32", *["openvino+bf16"] * (has_bf16 and precision != "fp32")]
    if precision != "int8":
        return dict.fromkeys(["onnxruntime", *openvino], workload.model)
    quantized = _for_openvino(workload, is_ragged)
    return {"onnxruntime": _for_onnxruntime(workload), **dict.fromkeys(openvino, quantized)}


def ncnn_peers(workload: Workload, precision: str) -> dict[str, Path]:
    """Its int8 needs tools that its Python package lacks."""
    path = workload.model.with_suffix(".ncnn.param")
    if not path.exists():
        command = [str(Path(sys.executable).with_name("pnnx")), workload.model.name, "fp16=0"]
        subprocess.run(command, cwd=path.parent, check=True, capture_output=True)
    return dict.fromkeys(["ncnn+f32", *["ncnn+bf16"] * (precision != "fp32")], path)


def _is_transformer(workload: Workload) -> bool:
    ops = [node.op_type for node in onnx.load(workload.model).graph.node]
    return ops.count("MatMul") > ops.count("Conv")


def _for_onnxruntime(workload: Workload) -> Path:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self._feeds = iter(workload.feeds("calib"))

        def get_next(self) -> Feed | None:
            return next(self._feeds, None)

    path, draft = (workload.model.with_suffix(f".{name}.onnx") for name in ("ort-int8", "draft"))
    if path.exists():
        return path
    if _is_transformer(workload):
        quantization.quantize_dynamic(
            workload.model, draft, per_channel=True, op_types_to_quantize=["MatMul"]
        )
    else:
        model = onnx.load(workload.model)
        if model.opset_import[0].version < _PER_CHANNEL_OPSET:
            model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
        onnx.save(model, draft)
        quantization.quant_pre_process(draft, draft, skip_symbolic_shape=True)
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            draft, draft, Reader(), per_channel=True, activation_type=unsigned
        )
    return draft.replace(path)


def _for_openvino(workload: Workload, is_ragged: bool) -> Path:
    path = workload.model.with_suffix(f".ov-int8{'-ragged' * is_ragged}.xml")
    if not path.exists():
        import nncf
        import openvino

        nncf.set_log_level(logging.ERROR)
        graph, feeds = openvino.Core().read_model(workload.model), workload.feeds("calib")
        if not is_ragged:
            graph.reshape({name: list(shape) for name, shape in workload.shapes.items()})
        kind = nncf.ModelType.TRANSFORMER if _is_transformer(workload) else None
        quantized = nncf.quantize(
            graph, nncf.Dataset(feeds), subset_size=len(feeds), model_type=kind
        )
        openvino.save_model(quantized, path, compress_to_fp16=False)
    return path
