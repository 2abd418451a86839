"""The demo, with a narrow random ResNet-18 in place of the downloaded one."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import save_file

import tvmprec
from examples.demo import __main__ as demo
from examples.demo.photos import CAT, as_pixels, calibration_pixels, read_photo
from examples.demo.resnet18 import INPUT, OUTPUT, resnet18


@pytest.fixture(scope="module")
def weights():
    random, made = np.random.default_rng(0), {}

    def conv_norm(conv, norm, inputs, outputs, side):
        kernel = random.normal(size=(outputs, inputs, side, side))
        made[f"{conv}.weight"] = kernel / np.sqrt(kernel[0].size)
        for name in ("weight", "running_var"):
            made[f"{norm}.{name}"] = random.uniform(0.5, 1.5, outputs)
        for name in ("bias", "running_mean"):
            made[f"{norm}.{name}"] = random.normal(0, 0.1, outputs)

    widths = [8, 8, 16, 16, 32]
    conv_norm("conv1", "bn1", 3, widths[0], 7)
    for layer in range(1, 5):
        before, width, first = widths[layer - 1], widths[layer], f"layer{layer}.0"
        for block, inputs in [(first, before), (f"layer{layer}.1", width)]:
            conv_norm(f"{block}.conv1", f"{block}.bn1", inputs, width, 3)
            conv_norm(f"{block}.conv2", f"{block}.bn2", width, width, 3)
        if layer > 1:
            conv_norm(f"{first}.downsample.0", f"{first}.downsample.1", before, width, 1)
    made |= {"fc.weight": random.normal(size=(10, widths[-1])), "fc.bias": random.normal(size=10)}
    return {name: array.astype(np.float32) for name, array in made.items()}


def test_model_uses_every_weight_and_keeps_batch_norm(weights):
    model = resnet18(weights | {"bn1.num_batches_tracked": np.array(1)})
    onnx.checker.check_model(model, full_check=True)
    assert {tensor.name for tensor in model.graph.initializer} == set(weights)
    ops = {node.name: node.op_type for node in model.graph.node}
    assert ops["/layer1/0/conv1"] == "Conv"
    assert list(ops.values()).count("BatchNormalization") == 20


def test_calibration_photos_are_distinct_and_leave_out_the_cat():
    samples = [*calibration_pixels(), as_pixels(read_photo(CAT))]
    assert len({pixels.tobytes() for pixels in samples}) == len(samples) > 36
    assert {(pixels.shape, pixels.dtype.name) for pixels in samples} == {
        ((1, 3, 224, 224), "float32")
    }


def test_demo_agrees_with_onnx_runtime(weights, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_file(weights, "model.safetensors")
    classes = {index: f"class{index}, synonym" for index in range(10)}
    (tmp_path / "config.json").write_text(json.dumps({"id2label": classes}))
    monkeypatch.setattr(demo, "hf_hub_download", lambda _, file: file)
    demo.main()

    cat = {INPUT: as_pixels(read_photo(CAT))}
    (expected,) = onnxruntime.InferenceSession(demo.FOLDER / "resnet18.onnx").run(None, cat)
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    for precision, bound in [("fp32", 1e-5), ("bf16", 0.02), ("int8", 0.05)]:
        assert [precision, f"class{expected.argmax()}"] in rows
        with tvmprec.load(demo.FOLDER / f"resnet18-{precision}.so") as model:
            error = model.run(cat)[OUTPUT] - expected
        assert np.linalg.norm(error) < bound * np.linalg.norm(expected)


def test_failed_download_is_explained(monkeypatch):
    def fail(*_):
        raise OSError("no route")

    monkeypatch.setattr(demo, "hf_hub_download", fail)
    with pytest.raises(SystemExit, match=r"(?s)Cannot download .*resnet18.*connection.*no route"):
        demo.main()
