"""`compare`, and the JSON and HTML reports."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest

import tvmprec
from tests.support.architectures import Net, architecture, inception, run, small_cnn, with_culprit
from tests.support.graphs import random_samples
from tvmprec.cli.tables import print_comparison
from tvmprec.schedules.targets import find_target, runs_on_host

UNGUARDED = tvmprec.Quantization(equalization=False, fallback=False)
HOSTILE = ['<script>alert("x")</script>', '"><img src=x>&amp;', "层\\ {0} %s #1"]


def hostile():
    net = Net(**{"<i>in": (4, 8)})
    y = "<i>in"
    for name in HOSTILE:
        y = net.gemm(y, 8, name=name)
    return net.model(y)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def strict_json(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def test_the_planted_culprit_is_named(tmp_path):
    model, samples = with_culprit(), random_samples(with_culprit())
    report, errors = run(model, tmp_path, "int8", samples, quantization=UNGUARDED)
    found = tvmprec.compare(model, report.library, samples, report=tmp_path / "r.json")
    assert (found.samples, found.culprits, found.simulated) == (4, ["fc2"], False)
    assert found.outputs == pytest.approx(errors, rel=1e-3)
    assert not found.out_of_range
    layers = {layer.name: layer for layer in found.layers}
    assert layers["fc2"].share > 0.95 and sum(x.share for x in found.layers) == pytest.approx(1)
    assert layers["fc0"].error < 0.02 < 0.2 < layers["fc2"].error
    assert layers["fc3"].error == pytest.approx(errors["fc3"], rel=1e-3)
    assert strict_json(tmp_path / "r.json")["culprits"] == ["fc2"]


def test_a_layer_that_equalization_saved_is_not_blamed(tmp_path):
    net, sizes = Net(x=(1, 8, 12, 12)), np.geomspace(1, 0.02, 16).reshape(-1, 1, 1, 1)
    y = net.op("Conv", "x", net.random(16, 8, 1, 1) * sizes)
    model = net.model(net.op("Conv", y, net.random(16, 1, 3, 3) / sizes, group=16, name="saved"))
    report, _ = run(model, tmp_path, "int8")
    found = tvmprec.compare(model, report.library, random_samples(model))
    assert found.layers[-1].share < 0.9


def test_a_pool_that_carries_gains_is_not_blamed(tmp_path):
    net, sizes = Net(x=(1, 8, 12, 12)), np.geomspace(1, 0.002, 16).reshape(-1, 1, 1)
    y = net.pool(net.op("Conv", "x", net.random(16, 8, 1, 1) * sizes[:, None]), name="pool")
    model = net.model(net.op("Conv", y, net.random(8, 16, 1, 1) / sizes))
    report, _ = run(model, tmp_path, "int8")
    found = tvmprec.compare(model, report.library, random_samples(model))
    assert report.plan.tensors["pool"].gains and found.layers[1].precision == "int8"
    assert found.layers[1].share < 0.5 and max(found.clipped.values()) < 0.01


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_every_layer_of_a_branching_network_is_measured(tmp_path, precision):
    model = architecture(inception)
    report, errors = run(model, tmp_path, precision)
    found = tvmprec.compare(model, report.library, random_samples(model))
    assert found.outputs == pytest.approx(errors, rel=1e-2, abs=1e-6)
    assert [x.name for x in found.layers] == [x.name for x in report.layers]
    assert all((x.error > 0) == (precision != "fp32") for x in found.layers)
    assert bool(found.culprits) == (precision != "fp32")


def test_data_outside_the_calibrated_range_is_named_as_the_cause(tmp_path, capsys):
    net, sizes = Net(x=(1, 8, 12, 12)), np.geomspace(1, 0.05, 8, dtype="float32").reshape(-1, 1, 1)
    model = net.model(net.op("Conv", "x", net.random(8, 1, 3, 3), group=8, name="y"))
    samples = [{"x": x["x"] * sizes} for x in random_samples(model)]
    options = tvmprec.Quantization(ranges="minmax")
    report, _ = run(model, tmp_path, "int8", samples, quantization=options)
    usual = tvmprec.compare(model, report.library, samples)
    assert (usual.clipped, usual.out_of_range) == ({"x": 0}, [])

    loud, planned = 4 * np.stack([x["x"] for x in samples]), report.plan.tensors["x"]
    stored = loud * np.reshape(planned.gains, (-1, 1, 1))
    outside = np.mean((stored < planned.range[0]) | (stored > planned.range[1]))
    found = tvmprec.compare(model, report.library, {"x": loud}, report=tmp_path / "r.html")
    assert found.layers[0].clipped == found.clipped["x"] == pytest.approx(outside, rel=0.03)
    assert found.out_of_range == ["x"] and found.seconds > 0 and found.fp32_seconds > 0
    print_comparison(found)
    for text in (capsys.readouterr().out, Page(tmp_path / "r.html").text):
        assert "outside the calibrated range" in text and "--override" not in text


def test_layers_may_read_a_view_of_shuffled_channels(tmp_path):
    net = Net(x=(1, 4, 6, 6))
    pairs = net.op("Reshape", net.conv("x", 16, 1), np.array([8, 2, 36]))
    turned = net.op("Transpose", pairs, perm=[1, 0, 2])
    halves = net.op("Reshape", turned, np.array([2, 1, 8, 6, 6]))
    left, right = (net.op("Gather", halves, np.array(at)) for at in (0, 1))
    model = net.model(net.conv(net.op("Concat", left, net.conv(right, 8, 1), axis=1), 4, 1))
    report, errors = run(model, tmp_path, "int8")
    found = tvmprec.compare(model, report.library, random_samples(model))
    assert found.outputs == pytest.approx(errors, rel=1e-2)
    assert sum(x.share for x in found.layers) == pytest.approx(1)


def test_pools_that_share_a_scale_are_shown_with_it(tmp_path):
    net = Net(x=(1, 4, 8, 8))
    model = net.model(net.pool(net.pool("x")))
    run(model, tmp_path, overrides={"*": "int8"}, report=tmp_path / "r.json")
    first, second = (x["operand"] for x in strict_json(tmp_path / "r.json")["layers"])
    assert first["range"] == second["range"] and first["low"] < second["low"]


def test_the_json_report_has_precision_time_error_and_histograms(tmp_path):
    report, errors = run(hostile(), tmp_path, "int8", report=tmp_path / "r.json")
    document = strict_json(tmp_path / "r.json")
    assert (document["format_version"], document["library"]) == (1, "model.so")
    assert document["outputs"][0]["error"] == pytest.approx(errors[HOSTILE[-1]], rel=1e-3)
    assert [layer["name"] for layer in document["layers"]] == HOSTILE
    for layer in document["layers"]:
        operand = layer["operand"]
        assert layer["precision"] == "int8" and layer["seconds"] >= 0 and layer["error"] > 0
        assert sum(operand["counts"]) == 4 * 32
        low, high = report.plan.tensors[operand["name"]].range  # The zero point is rounded.
        assert operand["range"] == pytest.approx([low, high], abs=(high - low) / 255)


def test_the_page_is_self_contained_and_escapes_names(tmp_path):
    run(hostile(), tmp_path, "int8", report=tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    tags = [tag for tag, _ in page.tags]
    assert all(name in page.text for name in [*HOSTILE, "<i>in"])
    assert not {"script", "img", "link"} & set(tags)
    assert all("src" not in a and a.get("href", "#")[0] == "#" for _, a in page.tags)
    assert tags.count("svg") == tags.count("rect") == 3


@pytest.mark.parametrize("suffix", ["json", "html"])
def test_a_report_shows_an_overflow(tmp_path, suffix):
    model, path = with_culprit(), tmp_path / f"r.{suffix}"
    library = run(model, tmp_path, "fp16")[0].library
    found = tvmprec.compare(model, library, [{"x": np.full((16, 32), 1e5, "float32")}], report=path)
    assert found.outputs == {"fc3": np.inf} and "fc0" in found.culprits
    if suffix == "json":
        assert strict_json(path)["outputs"][0]["error"] == "inf"
    else:
        assert "not finite" in Page(path).text


def test_a_report_leaves_out_what_it_cannot_measure(tmp_path):
    target = next(t for t in ("arm-neon", "x86-avx2") if not runs_on_host(find_target(t)))
    for name in ("r.html", "r.json"):
        tvmprec.compile(small_cnn(), tmp_path / "m.so", target=target, report=tmp_path / name)
    document = strict_json(tmp_path / "r.json")
    assert (document["seconds"], document["samples"]) == (None, 0)
    assert {(x["seconds"], x["error"], x["operand"]) for x in document["layers"]} == {(None,) * 3}
    assert "not run on this CPU" in Page(tmp_path / "r.html").text


def test_bad_arguments_are_refused(tmp_path):
    model, samples = small_cnn(), random_samples(small_cnn())
    library = tvmprec.compile(model, tmp_path / "m.so").library
    with pytest.raises(tvmprec.Error, match="compiled from another model"):
        tvmprec.compare(with_culprit(), library, samples)
    with pytest.raises(tvmprec.Error, match="no samples"):
        tvmprec.compare(model, library, [])
    with pytest.raises(tvmprec.Error, match=r"NAME\.html or NAME\.json"):
        tvmprec.compare(model, library, samples, report=tmp_path / "r.pdf")
