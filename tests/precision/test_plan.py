"""Saving a plan, editing it, and compiling from it."""

import copy
import json

import pytest

import tvmprec
from tests.support.architectures import (
    Net,
    architecture,
    beyond,
    inception,
    layer_of,
    precisions,
    run,
    small_cnn,
)
from tests.support.graphs import TOLERANCE, random_samples
from tvmprec import Plan, Quantization


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return run(small_cnn(), tmp_path_factory.mktemp("saved"), "int8")[0].plan.to_json()


@pytest.fixture
def document(saved):
    return json.loads(saved)


def replayed(document, folder, model=None, **options):
    (folder / "plan.json").write_text(json.dumps(document))
    return run(model or small_cnn(), folder, plan=folder / "plan.json", **options)


def tokens():
    net = Net(x=(1, 8, 16))
    y = net.op("Add", "x", net.op("Gather", net.random(4, 16), net.input("id", (), "int64")))
    y = net.op("Gelu", net.matmul(y, 32, bias=True, name="größer"))
    return net.model(net.op("Softmax", net.matmul(y, 16)))


@pytest.mark.parametrize(
    ("model", "precision", "options"),
    [
        (small_cnn(), "int8", {"overrides": {"norm1": "bf16", "fc": "fp32"}}),
        (small_cnn(), "auto", {"max_error": 0.5}),
        (tokens(), "int8", {}),
        (architecture(inception), "int8", {"quantization": Quantization(weights="per-tensor")}),
    ],
    ids=["split", "auto", "rows", "concat"],
)
def test_a_saved_plan_gives_the_same_library_without_data(tmp_path, model, precision, options):
    first, errors = run(model, tmp_path / "a", precision, **options)
    first.plan.save(tmp_path / "plan.json")
    second = tvmprec.compile(model, tmp_path / "b/model.so", plan=tmp_path / "plan.json")
    assert not beyond(errors, TOLERANCE["int8"])
    assert Plan.load(tmp_path / "plan.json") == first.plan == second.plan
    assert second.library.read_bytes() == first.library.read_bytes()


def test_a_plan_is_versioned_and_speaks_in_onnx_names(document):
    assert document["format_version"] == 1
    assert list(document["layers"]) == ["conv1", "conv2", "fc"]
    values = [x["x"] for x in random_samples(small_cnn())]
    low, high = document["tensors"]["x"]["range"]
    assert min(x.min() for x in values) - 1e-6 <= low < -2 < 2 < high


def test_edited_precisions_are_followed(tmp_path, document):
    document["layers"] |= {"conv1": "bf16", "conv2": {"precision": "fp32"}}
    del document["layers"]["fc"]
    report, errors = replayed(document, tmp_path)
    assert not beyond(errors, TOLERANCE["bf16"])
    assert precisions(report) == {"conv1": "bf16", "conv2": "fp32", "fc": "fp32"}
    assert all("plan" in layer.reason for layer in report.layers)


def test_an_edited_range_is_followed(tmp_path, document):
    document["tensors"]["x"]["range"] = [-0.5, 0.5]
    assert replayed(document, tmp_path)[1]["fc"] > 0.2


def test_an_entry_for_a_fused_node_splits_its_layer(tmp_path, document):
    document["layers"]["norm1"] = "fp32"
    report, errors = replayed(document, tmp_path)
    assert not beyond(errors, TOLERANCE["int8"])
    assert [(x.nodes, x.precision) for x in report.layers[:2]] == [
        (["conv1"], "int8"),
        (["norm1", "relu1"], "fp32"),
    ]
    assert tvmprec.compare(small_cnn(), report.library, random_samples(small_cnn())).outputs == (
        pytest.approx(errors, rel=1e-3)
    )


def test_overrides_beat_a_plan(tmp_path, document):
    document["layers"]["conv2"] = "fp32"
    report, errors = replayed(document, tmp_path, overrides={"fc": "bf16", "relu2": "int8"})
    assert not beyond(errors, TOLERANCE["int8"])
    assert [layer_of(report, name).precision for name in ("fc", "relu2")] == ["bf16", "int8"]


def test_a_plan_object_is_edited_and_checked_like_a_file(tmp_path, saved):
    plan = Plan.from_json(saved)
    plan.layers["fc"] = "fp16"
    assert precisions(run(small_cnn(), tmp_path, plan=plan)[0])["fc"] == "fp16"
    plan.layers["fc"] = "half"
    with pytest.raises(tvmprec.Error, match="'fc' is 'half'"):
        run(small_cnn(), tmp_path, plan=plan)


def test_a_plan_for_another_model_is_refused_unless_its_digest_is_deleted(tmp_path, document):
    other = copy.deepcopy(small_cnn())
    other.graph.initializer[-1].raw_data = bytes(40)
    with pytest.raises(tvmprec.Error, match="made for another model"):
        replayed(document, tmp_path, other)
    del document["model"]
    assert not beyond(replayed(document, tmp_path, other)[1], TOLERANCE["int8"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_accepted(tmp_path, saved, encoding):
    (tmp_path / "plan.json").write_text(saved, encoding)
    assert Plan.load(tmp_path / "plan.json") == Plan.from_json(saved)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"format_version": 3}, "version 3. Upgrade"),
        ({"layer": {}}, "unknown field 'layer'. The nearest are 'layers'"),
        ({"layers": []}, "'layers' that is not a dict"),
        ({"layers": {"conv_1": "fp32"}}, "'conv_1', which is no node. The nearest are 'conv1'"),
        ({"layers": {"fc": "int3"}}, "'fc' is 'int3'"),
        ({"splits": ["relu_1"]}, "'relu_1', which is no node"),
        ({"tensors": {}}, "no int8 range for 'x'"),
        ({"tensors": {"x": {"range": [1, 0]}}}, r"must be \[low, high\]"),
        ({"tensors": {"x": {"range": [0, float("nan")]}}}, "finite"),
        ({"tensors": {"x": {"range": [0, 1], "gains": [0]}}}, "positive"),
        ({"tensors": {"x": {"range": [0, 1], "means": [0]}}}, "not one a channel"),
    ],
)
def test_a_wrong_edit_is_refused(tmp_path, document, edit, message):
    with pytest.raises(tvmprec.Error, match=message):
        replayed(document | edit, tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"layers": {,}}', "not valid JSON.*line 1"),
        (b"\xff\x00\xfe", "not valid JSON"),
        (b"[]", "must be an object"),
        (b'{"layers": {"a": "fp32", "a": "int8"}}', "'a' twice"),
    ],
)
def test_a_file_that_is_no_plan_is_refused(tmp_path, text, message):
    (tmp_path / "plan.json").write_bytes(text)
    with pytest.raises(tvmprec.Error, match=f"plan.json.*{message}"):
        tvmprec.compile(small_cnn(), tmp_path / "m.so", plan=tmp_path / "plan.json")


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"quantization": Quantization()}])
def test_options_that_a_plan_has_settled_are_refused(tmp_path, saved, options):
    with pytest.raises(tvmprec.Error, match="has settled"):
        tvmprec.compile(small_cnn(), tmp_path / "m.so", plan=Plan.from_json(saved), **options)
