"""`adapt` in one process: statistics, int8, checkpoints and refusals."""

import json
import signal
import subprocess
import time

import numpy as np
import onnx
import pytest

import tvmprec
from tests.support.graphs import model, reference, relative_error, results, weights
from tests.support.training import (
    ENVIRONMENT,
    arrays_of,
    command,
    forward,
    norm_weights,
    shifted_samples,
    small_cnn,
)
from tvmprec.cli import main


def names(source):
    graph = source.graph
    tensors = [name for node in graph.node for name in node.output]
    return {*tensors, *(x.name for x in (*graph.node, *graph.initializer, *graph.input))}


def test_statistics_cover_all_samples_whatever_the_exporter_shared(tmp_path):
    net = model(
        """net (float[1,2,4,4] x) => (float[1,2,4,4] y, float[1,2] z) {
            also_ones = Identity(ones)
            y = BatchNormalization(x, ones, zeros, zeros, also_ones)
            means = ReduceMean<axes=[2,3]>(x)
            rows = Reshape(means, shape)
            z = BatchNormalization(rows, ones, zeros, zeros, ones)
        }""",
        ones=np.ones(2), zeros=np.zeros(2), shape=[1, 2],
    )  # fmt: skip
    untouched, x = net.SerializeToString(), shifted_samples(13)["x"] + np.float32(1000)
    data = ({"x": row, "label": "not read"} for row in x)
    result = tvmprec.adapt(net, tmp_path / "out.onnx", data=data, batch=5)
    adapted = onnx.load(result.output)
    onnx.checker.check_model(adapted, full_check=True)
    assert net.SerializeToString() == untouched
    assert names(net) <= names(adapted)
    for output in reference(adapted, [{"x": row[None]} for row in x]):
        channels = np.moveaxis(output, 2, 0).reshape(2, -1).astype("float64")
        np.testing.assert_allclose(channels.mean(1), 0, atol=1e-4)
        np.testing.assert_allclose(channels.var(1), 1, atol=1e-4)


def test_int8_trains_towards_fp32_and_compiles_with_its_scales(tmp_path):
    net = model(
        """net (float[N,4,6,6] x) => (float[N,5] y) {
            [stem] a = Conv<pads=[1,1,1,1]>(x, w1)
            n = BatchNormalization(a, scale, shift, mean, var)
            b = Relu(n)
            [body] c = Conv<pads=[1,1,1,1]>(b, w2)
            d = Add(c, b)
            e = Flatten(d)
            [head] f = Gemm(e, w3)
            [last] y = MatMul(f, w4)
        }""",
        w1=weights(8, 4, 3, 3), **norm_weights("", 8), w2=weights(8, 8, 3, 3),
        w3=weights(288, 8), w4=weights(8, 5),
    )  # fmt: skip
    x = np.random.default_rng(0).normal(size=(8, 4, 6, 6)).astype("float32")
    options = {"data": {"x": x}, "precision": "int8", "overrides": {"last": "fp32"}, "lr": 0.002}
    options |= {"checkpoint": tmp_path / "run.npz", "target": "x86-avx2"}
    result = tvmprec.adapt(net, tmp_path / "out.onnx", steps=40, **options)
    assert np.mean(result.losses[-10:]) < 0.75 * result.losses[0]
    adapted = onnx.load(result.output)
    onnx.checker.check_model(adapted, full_check=True)
    assert names(net) <= names(adapted)

    report = tvmprec.compile(adapted, tmp_path / "out.so", shapes={"x": x.shape})
    precisions = {layer.name: layer.precision for layer in report.layers}
    assert precisions == {"stem": "int8", "body": "int8", "head": "int8", "last": "fp32"}
    (got,), (want,) = results(report.library, [{"x": x}]), reference(net, [{"x": x}])
    assert relative_error(got, reference(adapted, [{"x": x}])[0]) < 1e-3
    # The next step's loss is the file's own error, so the library rounds as training did.
    following = tvmprec.adapt(net, tmp_path / "more.onnx", steps=41, **options)
    assert following.losses[:40] == result.losses
    assert relative_error(got, want) ** 2 == pytest.approx(following.losses[40], rel=0.02)


def test_statistics_in_bf16_of_a_model_with_external_weights(tmp_path):
    net, data = small_cnn(), shifted_samples()
    source = tmp_path / "source" / "net.onnx"
    source.parent.mkdir()
    onnx.save(small_cnn(), source, save_as_external_data=True, location="w", size_threshold=0)
    with pytest.raises(tvmprec.Error, match="also an input"):
        tvmprec.adapt(source, source.with_name("w"), data=data)
    tvmprec.adapt(source, tmp_path / "out.onnx", data=data, precision="bf16")
    got, low = arrays_of(tmp_path / "out.onnx")["var1"], {"conv1": "bfloat16"}
    rounded, exact = (
        forward(net, arrays_of(net), data["x"], x)[0]["a"].var((0, 2, 3)) for x in (low, {})
    )
    assert relative_error(got, rounded) < 1e-6 < 1e-4 < relative_error(got, exact)


def classifier():
    return model(
        """net (float[1,4] x) => (float[1,3] y) {
            scores = Gemm(x, w)
            y = Softmax(scores)
        }""",
        w=weights(4, 3),
    )


def points(count=10):
    rng = np.random.default_rng(0)
    return {"x": rng.normal(size=(count, 4)).astype("float32"), "label": np.arange(count) % 3}


def test_a_killed_run_resumes_to_the_same_result(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "net.onnx")
    np.savez("data.npz", **points())
    options = ["adapt", "net.onnx", "--data", "data.npz", "--batch", "3", "--lr", "0.01"]
    saving = [*options, "--checkpoint", "run.npz", "-o", "resumed.onnx"]
    endless = command("-m", "tvmprec", *saving, "--checkpoint-every", 7, "--steps", 10**9)
    with subprocess.Popen(endless, env=ENVIRONMENT) as process:
        while process.poll() is None and not (tmp_path / "run.npz").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (tmp_path / "resumed.onnx").exists()
    with np.load("run.npz", allow_pickle=False) as stored:
        arrays = dict(stored)
    header = json.loads(arrays["tvmprec_checkpoint"].tobytes())
    steps = ["--steps", str(len(header["losses"]) + 20)]
    assert main([*saving, *steps]) == 0
    assert f"Resumed after step {len(header['losses'])}" in capsys.readouterr().out
    assert main([*options, *steps, "-o", "whole.onnx"]) == 0
    assert (tmp_path / "resumed.onnx").read_bytes() == (tmp_path / "whole.onnx").read_bytes()

    def refusal(*more):
        assert main([*saving, *steps, *more]) == 1
        return capsys.readouterr().err

    assert "differs in 'lr', 'seed'" in refusal("--lr", "0.5", "--seed", "1")
    assert "past the 2" in refusal("--steps", "2")
    newer = json.dumps(header | {"format_version": 2}).encode()
    np.savez("run.npz", **arrays | {"tvmprec_checkpoint": np.frombuffer(newer, "uint8")})
    assert "newer format" in refusal()
    (tmp_path / "run.npz").write_bytes((tmp_path / "run.npz").read_bytes()[:200])
    assert "is damaged" in refusal()


@pytest.mark.parametrize("options", [{"batch": 1, "steps": 1}, {"batch": 1}, {"batch": 2}])
def test_batch_norm_of_single_values_is_refused(tmp_path, options):
    net = model(
        """net (float[N,4] x) => (float[N,4] y) {
            y = BatchNormalization(x, scale, shift, mean, var)
        }""",
        **norm_weights("", 4),
    )
    with pytest.raises(tvmprec.Error, match="'y' one value in each channel"):
        tvmprec.adapt(net, tmp_path / "out.onnx", data=points(3), **options)


def test_a_loss_that_turns_non_finite_writes_nothing(tmp_path):
    data = points() | {"x": points()["x"] * 1e20}
    with pytest.raises(tvmprec.Error, match=r"loss is not finite at step 2.*learning rate"):
        tvmprec.adapt(classifier(), tmp_path / "out.onnx", data=data, steps=5, lr=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": None}, "no BatchNormalization.*folded.*--steps"),
        ({"data": points() | {"label": np.arange(10)}}, "Sample 3 has the label 3.*0 to 2"),
        ({"data": points() | {"label": np.full(10, -1)}}, "label -1"),
        ({"data": points() | {"label": np.zeros(9, int)}}, "9 of 'label'"),
        ({"data": points() | {"x": np.full((10, 4), np.nan)}}, "Sample 0 has NaN"),
        ({"data": "missing.npz"}, "Cannot read 'missing.npz'"),
        ({"steps": 0}, "`steps` is 0"),
        ({"batch": 2.5}, "`batch` is 2.5"),
        ({"lr": float("nan")}, "learning rate is nan"),
        ({"momentum": 1}, "momentum is 1"),
        ({"precision": "auto"}, "'auto', which is unknown"),
        ({"overrides": {"nowhere": "fp16"}}, "matches no node"),
        ({"output": "net.onnx"}, "also an input"),
        ({"checkpoint": "out.onnx"}, "also an input or another output"),
        ({"checkpoint": "run.npz", "data": "."}, "would be among the samples"),
        ({"checkpoint": True}, "checkpoint is True"),
        ({"output": None}, "output is None"),
    ],
)
def test_bad_requests(tmp_path, monkeypatch, changes, message):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "net.onnx")
    with pytest.raises(tvmprec.Error, match=message):
        tvmprec.adapt("net.onnx", **{"output": "out.onnx", "data": points(), "steps": 1} | changes)
    assert [path.name for path in tmp_path.iterdir()] == ["net.onnx"]
    assert onnx.load("net.onnx") == classifier()


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            "[down] b = Floor(a) [near] y = Round(b)",
            r"Floor \(node 'down'\); Round \(node 'near'\)",
        ),
        ("all = ReduceMean(a) y = Sub(a, all)", "separate samples.*'all'"),
        ("y = Softmax<axis=0>(a)", "separate samples.*works across them"),
        ("b = Squeeze(a) c = Softmax<axis=0>(b) y = Reshape(c, rows)", "separate samples.*'b'"),
        ("y, at = TopK(a, two)", "no gradient: TopK"),
        ("q = QuantizeLinear(a, s) y = DequantizeLinear(q, s)", "quantized already"),
        ("y = Softmax<axis=1>(a)", "Labels need one float32 output"),
    ],
)
def test_models_that_cannot_be_trained(tmp_path, nodes, message):
    shape = (2, 3) if "axis=1" in nodes else (1, 3)
    net = model(
        f"net (float[1,{shape[0]},4] x) => (float y) {{ a = MatMul(x, w) {nodes} }}",
        w=weights(4, 3), s=0.1, two=[2], rows=[-1, 3],
    )  # fmt: skip
    net.graph.output[0].type.tensor_type.ClearField("shape")
    data = {"x": np.ones((3, shape[0], 4)), "label": [0, 1, 2]}
    with pytest.raises(tvmprec.Error, match=message):
        tvmprec.adapt(net, tmp_path / "out.onnx", data=data, steps=1)
