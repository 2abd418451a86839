"""The Python interface, as a user of the release calls it.

`compare` and `adapt` are in test_formats.py. A tracker is only listed, as it needs servers.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm
from onnx.reference import ReferenceEvaluator
from tvm import relax

import tvmprec
from tests.release.common import (
    SMALL_SHAPES,
    assert_contains,
    images,
    relative_error,
    skip_unless_host_runs_target,
    stored_json,
)
from tvmprec import transform

PLAIN_INT8 = {"bias_correction": False, "equalization": False, "row_scales": False}


def exact(x, output="y"):
    return ReferenceEvaluator("small.onnx").run([output], {"x": x})[0]


def test_compile_load_and_run():
    result = tvmprec.compile(
        model=onnx.load("small.onnx"),
        output=Path("net.so"),
        precision="bf16",
        shapes=SMALL_SHAPES,
        target="native",
        overrides={"op:Gemm": "fp32"},
        outputs=["active", "y"],
        threads=1,
        report="net.html",
        prefix="net",
    )
    assert (result.library, result.header) == (Path("net.so"), Path("net.h"))
    assert (result.size, result.summary) == (Path("net.so").stat().st_size, None)
    assert result.shapes == SMALL_SHAPES and result.plan.precision == "bf16"
    assert result.target == tvmprec.inspect(path="net.so")["target"] != "native"
    assert "net_run(" in result.header.read_text() and "/stem" in Path("net.html").read_text()
    stem, head = result.layers
    assert (stem.name, stem.op, stem.precision, stem.reason) == ("/stem", "Conv", "bf16", None)
    assert stem.nodes[:3] == ["/stem", "/norm", "/active"] and "Relu" in stem.fused
    assert (stem.schedule, head.operations) == ("cost rule", 2 * 128 * 4) and stem.kernel
    assert head.precision == "fp32" and "override" in head.reason

    model = tvmprec.load(path="net.so", threads=1)
    assert [(x.name, x.dtype, x.shape) for x in model.inputs] == [("x", "float32", (1, 3, 8, 8))]
    assert [x.shape for x in model.outputs] == [(1, 8, 4, 4), (1, 4)]
    one, two = model.variants
    assert (one.inputs, two.outputs[1].shape, one.layers) == (model.inputs, (2, 4), model.layers)
    outputs = model.run(inputs={"x": images()[:2]})
    assert list(outputs) == ["active", "y"]
    for name, array in outputs.items():
        assert relative_error(array, exact(images()[:2], name)) < 0.02
    assert len(model.layer_seconds()) == 2 and min(model.layer_peaks()) > 0
    model.close()
    with pytest.raises(tvmprec.Error, match="closed"):
        model.run({"x": images()[:1]})


def test_photos_statistics_and_plans(photo):
    photos = tvmprec.Images(
        folder="photos", resize=10, crop=(8, 8), scale=2, mean=(1, 2, 3), std=4, channel_order="bgr"
    )
    assert (photos.folder, photos.resize, photos.channel_order) == ("photos", 10, "bgr")
    seen = tvmprec.calibrate(model="small.onnx", data=photos, shapes=SMALL_SHAPES[0], overrides={})
    seen.merge(other=seen).save(path="seen.npz")
    twice = tvmprec.Statistics.load(path="seen.npz")
    assert (twice.samples, twice.model) == (2, seen.model)

    options = tvmprec.Quantization(
        ranges="percentile",
        percentile=100,
        activations="int8",
        weights="per-tensor",
        full=True,
        **PLAIN_INT8,
    )
    plan = tvmprec.compile(
        "small.onnx",
        "net.so",
        precision="int8",
        calibration=twice,
        shapes=SMALL_SHAPES[0],
        quantization=options,
    ).plan
    assert (plan.weights, plan.splits, plan.model) == ("per-tensor", [], seen.model)
    layer, tensor = plan.layers["/stem"], plan.tensors["x"]
    assert (layer.precision, layer.reason, layer.row_scales) == ("int8", None, False)
    largest = ((photo[1:9, 2:10, ::-1] / 2 - (1, 2, 3)) / 4).max()
    assert tensor.range == pytest.approx((-largest, largest), rel=0.02)
    assert tensor.gains is tensor.means is None

    plan.save(path="plan.json")
    assert tvmprec.Plan.load(path="plan.json") == tvmprec.Plan.from_json(text=plan.to_json())
    edited = tvmprec.Plan(precision="int8", layers=dict(plan.layers), tensors=plan.tensors)
    edited.layers["/y"] = "fp16"
    assert json.loads(edited.to_json())["layers"]["/y"] == "fp16"
    result = tvmprec.compile("small.onnx", "net.so", plan=edited, shapes=SMALL_SHAPES[0])
    assert [layer.precision for layer in result.layers] == ["int8", "fp16"]


def test_auto_with_a_metric():
    samples = [{"x": image[None]} for image in images()]

    def score(model):
        assert ([x.name for x in model.inputs], [x.name for x in model.outputs]) == (["x"], ["y"])
        return -relative_error(model.run(samples[0])["y"], exact(samples[0]["x"]))

    result = tvmprec.compile(
        "small.onnx", "net.so", precision="auto", calibration=samples, metric=score, max_drop=0.1
    )
    with tvmprec.load(result.library) as model:
        assert score(model) >= -0.1 and result.summary


def test_tune_appends_to_the_stored_log():
    skip_unless_host_runs_target()
    log = Path("logs/x86-avx2.jsonl")
    stored = log.read_text()
    tuning = tvmprec.tune(
        model="small.onnx",
        logs="logs",
        minutes=0.001,
        precision="fp32",
        calibration=None,
        shapes=SMALL_SHAPES[0],
        target="x86-avx2",
        overrides={"/stem": "fp32"},
        max_error=None,
        metric=None,
        max_drop=None,
        plan=None,
        quantization=None,
        outputs=["active"],
        threads=1,
        tracker=None,
        key=None,
    )
    assert (tuning.log, tuning.failed, tuning.resumed) == (log, 0, 0)
    assert tuning.trials > 0 and tuning.before > 0 and tuning.after > 0
    assert "1 thread" in tuning.machine
    (layer,) = tuning.layers
    assert layer.name == "/stem" and layer.before > 0 and layer.after > 0 and layer.kernel
    assert log.read_text().startswith(stored)
    first, *_, last = map(json.loads, log.read_text().splitlines())
    assert first.keys() <= last.keys() and last["precision"] == "fp32"


def test_bench():
    skip_unless_host_runs_target()
    timing = tvmprec.bench(library="small.so", threads=1, seconds=0, inputs="data.npz", peaks=True)
    assert timing.runs >= 3 and 0 < timing.fastest <= timing.median
    assert [layer.name for layer, seconds in timing.layers if seconds > 0] == ["/stem", "/y"]
    assert timing.peaks.keys() == {"/stem", "/y"}


def test_inspect_a_model():
    described = tvmprec.inspect("small.onnx", shapes=SMALL_SHAPES[0])
    assert_contains(described, stored_json("expected.json")["small"]["inspected_model"])


def test_a_refusal_is_an_error_that_names_its_cause():
    with pytest.raises(tvmprec.Error, match=r"missing\.onnx"):
        tvmprec.compile("missing.onnx", "net.so")


def test_the_relax_passes_give_what_tvm_builds():
    rng = np.random.default_rng(0)
    w, v = (rng.normal(size=shape).astype("float32") for shape in ((4, 3, 1, 1), (256, 4)))
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((1, 3, 8, 8), "float32"))
    with builder.function("main", [x]):
        stem = builder.emit(relax.op.nn.conv2d(x, relax.const(w)), "stem")
        flat = relax.op.reshape(stem, (1, 256))
        builder.emit_func_output(builder.emit(relax.op.matmul(flat, relax.const(v)), "head"))

    choices = {"precision": "int8", "overrides": {"op:matmul": "fp16"}}
    module = transform.Simplify(**choices)(builder.get())
    plan = transform.make_plan(
        module=module,
        calibration={"x": images()},
        quantization=tvmprec.Quantization(ranges="minmax"),
        **choices,
    )
    assert {k: x.precision for k, x in plan.layers.items()} == {"stem": "int8", "head": "fp16"}
    lower = transform.LowerPrecision(
        plan=plan, avoid_saturation=True, cast_weights=True, outputs=["stem", "head"]
    )
    lowered = tvm.transform.Sequential([lower, transform.ChannelsLast()])(module)
    machine = relax.VirtualMachine(tvm.compile(lowered, "llvm"), tvm.cpu())
    got_stem, got_head = machine["main"](tvm.runtime.tensor(images()[:1]))
    want = np.einsum("nchw,fc->nfhw", images()[:1], w[..., 0, 0])
    assert relative_error(got_stem.numpy(), want) < 0.05
    assert relative_error(got_head.numpy(), want.reshape(1, 256) @ v) < 0.05
