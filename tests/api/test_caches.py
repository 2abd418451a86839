"""Decoders whose caches stay in the handle, against ONNX Runtime with its outputs fed back."""

import functools

import numpy as np
import pytest

import tvmprec
from tests.support import decoders, emulation
from tests.support.decoders import FedBack, compiled, decoder, feed, in_pieces, passage
from tests.support.graphs import relative_error
from tests.support.templates import wide_target
from tvmprec.schedules.targets import find_target, runs_on_host

CUTS = [67, 68, 69, 74, *range(75, 84)]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    def build(style):
        batch = 2 if style in ("capped", "gpt2") else 1
        return compiled(decoder(style), tmp_path_factory.mktemp(style), batch), batch

    return functools.cache(build)


def kernels(report):
    return " + ".join(layer.kernel for layer in report.layers)


@pytest.mark.parametrize("style", ["llama", "gpt2", "operator", "capped"])
def test_whole_in_pieces_and_after_a_truncation(built, style):
    report, batch = built(style)
    tokens, other = passage(90, batch), passage(90, batch, seed=1)
    want = in_pieces(FedBack(decoder(style), batch=batch), tokens, [])
    with tvmprec.load(report.library, 2) as model:
        assert [x.name for x in (*model.inputs, *model.outputs)] == ["ids", "mask", "logits"]
        for cuts in ([], CUTS, range(1, 90)):
            assert relative_error(in_pieces(model, tokens, cuts), want) < 1e-5
        model.truncate(21)
        model.run(feed(other, 21, 50))
        model.truncate(21)
        assert relative_error(model.run(feed(tokens, 21))["logits"], want[:, 21:]) < 1e-5
    is_in_place = style != "capped"
    assert kernels(report).count("cached attention") == 2 * is_in_place
    assert ("concat" not in kernels(report)) == is_in_place


@pytest.mark.parametrize("style", ["llama", "gpt2"])
def test_padding_on_the_left_and_rows_that_are_masked_whole(built, style):
    report, batch = built(style)
    tokens, peer = passage(40, batch), FedBack(decoder(style), batch=batch)
    with tvmprec.load(report.library) as model:
        for start, stop in [(0, 30), (30, 31), (31, 40)]:
            inputs = feed(tokens, start, stop)
            inputs["mask"][-1, :19] = 0
            assert relative_error(model.run(inputs)["logits"], peer.run(inputs)["logits"]) < 1e-5


@pytest.mark.parametrize("style", ["llama", "capped"])
def test_a_failed_call_leaves_the_cache_as_it_was(built, style):
    report, batch = built(style)
    tokens = passage(160, batch)
    with tvmprec.load(report.library) as model, tvmprec.load(report.library) as other:
        want = in_pieces(other, tokens[:, :150], [90])[:, 90:]
        model.run(feed(tokens, 0, 90))
        small = {"logits": np.empty((batch, 2, decoders.WORDS), "float32")}
        for message, call in {
            "cache is full.*151 entries.*150": lambda: model.run(feed(tokens, 90, 151)),
            "'mask' has a length of 9. Make it 99": lambda: model.run(feed(tokens[:, :9])),
            "out of range": lambda: model.run(feed(tokens + 1000, 90, 95)),
            "buffer for 'logits'": lambda: model.run(feed(tokens, 90, 95), out=small),
            "truncate to 91 entries.*the 90": lambda: model.truncate(91),
            "truncate to -1": lambda: model.truncate(-1),
        }.items():
            with pytest.raises(tvmprec.Error, match=message):
                call()
        np.testing.assert_array_equal(model.run(feed(tokens, 90, 150))["logits"], want)


def test_only_the_last_position_is_computed(tmp_path):
    shapes = {"ids": (1, tvmprec.Dim(1, 30)), "mask": (1, tvmprec.Dim(8, 150))}
    report = compiled(decoder(), tmp_path, shapes=shapes, last_position=["logits"])
    tokens = passage(30)
    want = in_pieces(FedBack(decoder()), tokens, [])[:, [19, 20, 29]]
    with tvmprec.load(report.library) as model:
        assert relative_error(in_pieces(model, tokens, [20, 21]), want) < 1e-5
        assert model.outputs[0].shape == (1, 1, decoders.WORDS)
    assert kernels(report).count("cached attention") == 2
    assert tvmprec.compare(decoder(), report.library, [feed(tokens)]).outputs == {"logits": 0}


@pytest.mark.parametrize("window", [-1, 7])
def test_a_file_from_genai(tmp_path, window):
    source, tokens = decoders.genai_decoder(window), passage(84)
    exact = {"op:MatMulNBits": "fp32"} if window > 0 else None
    report = compiled(source, tmp_path, overrides=exact)
    with tvmprec.load(report.library) as model:
        got, want = (in_pieces(x, tokens, CUTS) for x in (model, FedBack(source)))
        assert relative_error(got, want) < (1e-5 if exact else 0.03)
        model.reset()
        with pytest.raises(tvmprec.Error, match="counts 2 tokens, but there are 3"):
            model.run({"ids": tokens[:, :3], "mask": [[1, 1, 0]]})
    assert tvmprec.bench(report.library, seconds=0).runs
    assert "cached attention" in kernels(report) and "concat" not in kernels(report)
    assert kernels(report).count("grouped matmul") == (0 if exact else 2)


@pytest.mark.parametrize("target", ["wide", "x86-sse2", "arm-dotprod"])
def test_on_other_vector_units(tmp_path, monkeypatch, target):
    source, tokens = decoder(layers=1), passage(84)
    want, is_arm = in_pieces(FedBack(source), tokens, []), target.startswith("arm")
    target = wide_target(monkeypatch) if target == "wide" else target
    if not is_arm and not runs_on_host(find_target(target)):
        pytest.skip(f"this CPU cannot run {target}")
    library = compiled(source, tmp_path, target=target).library
    if is_arm:
        (got,) = emulation.results(library, "cortex-a76", feed(tokens), [want.shape])
    else:
        got = in_pieces(tvmprec.load(library), tokens, CUTS)
    assert relative_error(got, want) < 1e-5
