"""Steering single layers, and reading inner tensors."""

import numpy as np
import onnx
import pytest

import tvmprec
from tests.support.architectures import Net, beyond, layer_of, lenet, precisions, run, small_cnn
from tests.support.graphs import TOLERANCE, random_samples, reference, relative_error, results


@pytest.mark.parametrize("order", [1, -1])
def test_a_name_beats_the_longest_pattern_which_beats_the_type(tmp_path, order):
    overrides = [
        ("/net/fc1/Gemm", "fp32"),
        ("/net/fc[12]/Gem*", "int8"),
        ("*/fc*", "fp16"),
        ("op:Gemm", "bf16"),
        ("op:LSTM", "fp32"),
        ("op:Conv", "fp16"),
    ]
    report, errors = run(lenet(), tmp_path, "bf16", overrides=dict(overrides[::order]))
    assert not beyond(errors, TOLERANCE["int8"])
    products = [layer.precision for layer in report.layers if layer.op in ("Conv", "Gemm")]
    assert products == ["fp16", "fp16", "fp32", "int8", "fp16"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"relu1": "fp32"}, [(["conv1", "norm1"], "int8"), (["relu1"], "fp32")]),
        ({"norm1": "bf16"}, [(["conv1"], "int8"), (["norm1", "relu1"], "bf16")]),
        ({"conv1": "fp32", "relu1": "fp32"}, [(["conv1", "norm1", "relu1"], "fp32")]),
        ({"conv1": "fp32", "relu1": "int8"}, [(["conv1", "norm1"], "fp32"), (["relu1"], "int8")]),
    ],
)
def test_overrides_that_disagree_split_a_fusion(tmp_path, overrides, expected):
    report, errors = run(small_cnn(), tmp_path, "int8", overrides=overrides)
    assert not beyond(errors, TOLERANCE["int8"])
    assert [(layer.nodes, layer.precision) for layer in report.layers[:-2]] == expected


def test_an_override_on_a_fused_node_beats_caution(tmp_path):
    net = Net(x=(4, 8))
    model = net.model(net.op("Relu", net.op("Exp", "x"), name="relu"))
    report, errors = run(model, tmp_path, "bf16", overrides={"relu": "bf16"})
    assert not beyond(errors, TOLERANCE["bf16"])
    assert layer_of(report, "relu").precision == "bf16"


def test_patterns_match_pytorch_module_paths_in_metadata(tmp_path):
    model = small_cnn()
    scopes = {
        "conv1": "['', 'features', 'features.0', 'conv2d']",
        "conv2": "['', 'features', 'features.3', 'conv2d_1']",
        "fc": "not a list (",
    }
    for node in model.graph.node:
        if node.name in scopes:
            node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes[node.name])
    report, errors = run(model, tmp_path, overrides={"features.3": "fp16", "features": "bf16"})
    assert not beyond(errors, TOLERANCE["bf16"])
    assert precisions(report) == {"conv1": "bf16", "conv2": "fp16", "fc": "fp32"}
    with pytest.raises(tvmprec.Error, match=r"nearest names are 'features\.3'"):
        run(model, tmp_path, overrides={"feature.3": "bf16"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"precision": "int3"},
            "'int3', which is unknown. Choose from 'fp32'.*'int8', 'int4', 'auto'",
        ),
        ({"overrides": {"conv1": "auto"}}, "for 'conv1' is 'auto', which is unknown"),
        ({"overrides": {"op:LSTM": "half"}}, "'half', which is unknown"),
        ({"overrides": {"conv_2": "fp32"}}, "'conv_2' matches no node.*names are 'conv2'"),
        ({"overrides": {"head/*": "fp32"}}, "matches no node"),
        ({"overrides": ["conv1"]}, "must look like"),
        ({"overrides": {"fc": "int8"}}, "int8 needs calibration data"),
        ({"outputs": ["relu_1"]}, "no tensor 'relu_1'. The nearest are 'relu1'"),
        ({"outputs": ["fc", "fc"]}, "distinct tensor names"),
        ({"outputs": []}, "distinct tensor names"),
        ({"outputs": [0]}, "distinct tensor names"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(tvmprec.Error, match=message):
        tvmprec.compile(small_cnn(), tmp_path / "m.so", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("precision", TOLERANCE)
def test_any_inner_tensor_is_read_by_name_with_its_shape(tmp_path, precision):
    model, samples = small_cnn(), random_samples(small_cnn())
    onnx.save(model, tmp_path / "m.onnx")
    listed = {x["name"]: x["shape"] for x in tvmprec.inspect(tmp_path / "m.onnx")["tensors"]}
    names = [node.name for node in reversed(model.graph.node)]
    report = tvmprec.compile(
        model, tmp_path / "m.so", precision=precision, calibration=samples, outputs=names
    )
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names[1:]))
    pairs = zip(names, results(report.library, samples), reference(model, samples), strict=True)
    for name, got, want in pairs:
        assert list(np.shape(want)[1:]) == listed[name]
        assert relative_error(got, want) <= TOLERANCE[precision]
    assert layer_of(report, "conv1").nodes == ["conv1"]


def test_layers_that_no_chosen_output_needs_are_dropped(tmp_path):
    report = tvmprec.compile(small_cnn(), tmp_path / "m.so", outputs=["norm1"])
    assert [layer.nodes for layer in report.layers] == [["conv1", "norm1"]]
