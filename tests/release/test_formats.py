"""Files that the release wrote, in use. Each format is at version 1."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import tvmprec
from tests.release.common import (
    OVERRIDES,
    TARGET,
    TRAINING,
    assert_contains,
    host_runs_target,
    images,
    layer_rows,
    leaves,
    relative_error,
    run_on_images,
    skip_unless_host_runs_target,
    stored_json,
    tiles,
)

EXPECTED = stored_json("expected.json")
# A tenth of int8's own error. It allows for a few values that round the other way.
SAME_RESULT = 2e-3


def assert_same_results(library, name):
    skip_unless_host_runs_target()
    assert relative_error(run_on_images(library), EXPECTED[name]["y"]) < SAME_RESULT


@pytest.mark.parametrize("name", OVERRIDES)
def test_a_plan_compiles_to_the_same_layers_and_results(name):
    plan = stored_json(f"{name}.plan.json")
    assert any("#" in tensor for tensor in plan["tensors"])  # Names that the compiler made up.
    made = tvmprec.compile(f"{name}.onnx", "m.so", plan=f"{name}.plan.json", target=TARGET)
    assert layer_rows(made.layers) == EXPECTED[name]["layers"]
    assert_contains(json.loads(made.plan.to_json()), plan)
    assert_same_results(made.library, name)


@pytest.mark.parametrize("name", OVERRIDES)
def test_statistics_give_the_same_plan(name):
    options = {"calibration": f"{name}.statistics.npz", "overrides": OVERRIDES[name]}
    made = tvmprec.compile(f"{name}.onnx", "m.so", precision="int8", target=TARGET, **options)
    plan, stored = json.loads(made.plan.to_json()), stored_json(f"{name}.plan.json")
    assert_contains(plan, stored, rel=1e-3)
    assert plan["layers"].keys() == stored["layers"].keys()


@pytest.mark.parametrize("name", OVERRIDES)
def test_statistics_merge_with_new_ones_that_name_the_same_tensors(name):
    stored = tvmprec.Statistics.load(f"{name}.statistics.npz")
    new = tvmprec.calibrate(f"{name}.onnx", "data.npz", overrides=OVERRIDES[name])
    assert new.merge(stored).samples == 16
    for tensor, seen in stored.tensors.items():
        # A quantized tensor may be one step of 0.04 off on another CPU.
        ends = new.tensors[tensor].low, new.tensors[tensor].high
        assert ends == pytest.approx((seen.low, seen.high), abs=0.05), tensor


@pytest.mark.filterwarnings("error::UserWarning")  # Such as for a record that is skipped.
def test_a_tuning_log_sets_the_knobs():
    options = {"plan": "tuned.plan.json", "target": TARGET, "threads": 1}
    made = tvmprec.compile("tuned.onnx", "m.so", logs="logs", **options)
    layers = {layer.name: layer for layer in made.layers}
    assert "/chained" in layers["/wide"].nodes and "/residual" in layers["/point"].nodes
    assert {layers[name].precision for name in ("/wide", "/depthwise", "/point")} == {"int8"}
    assert tiles(made.layers) == EXPECTED["tuned"]["tiles"]
    assert all(x.schedule.startswith(f"log {TARGET}.jsonl") for x in made.layers if x.schedule)
    assert_same_results(made.library, "tuned")


def test_a_checkpoint_resumes():
    options = {"data": "data.npz", "checkpoint": "small.checkpoint.npz", **TRAINING}
    result = tvmprec.adapt("small.onnx", "adapted.onnx", steps=4, checkpoint_every=3, **options)
    assert (result.resumed, result.samples, result.workers) == (2, 8, 1)
    assert result.losses[:2] == EXPECTED["training"]["losses"][:2]
    # The third loss depends on the stored weights and scales, and the fourth on the velocities.
    assert result.losses == pytest.approx(EXPECTED["training"]["losses"], rel=5e-3)
    assert sorted(result.changed) == sorted(EXPECTED["training"]["changed"])
    assert "QuantizeLinear" in tvmprec.inspect(result.output)["operators"]


def test_a_library_is_inspected():
    assert_contains(tvmprec.inspect("small.so"), EXPECTED["small"]["inspected"])


def test_a_library_runs_each_of_its_shapes():
    skip_unless_host_runs_target()
    want = np.array(EXPECTED["small"]["y"], "float32")
    np.testing.assert_array_equal(run_on_images("small.so"), want)
    with tvmprec.load("small.so") as model:
        np.testing.assert_allclose(model.run({"x": images()[:2]})["y"], want[:2], atol=1e-5)
        assert layer_rows(model.layers) == EXPECTED["small"]["layers"]


def test_a_library_is_compared_and_its_report_has_every_key():
    """A CPU that cannot run the library rebuilds the plan that is inside it."""
    found = tvmprec.compare("small.onnx", "small.so", inputs="data.npz", report="report.json")
    want = EXPECTED["small"]["compared"] | {"simulated": not host_runs_target()}
    assert_contains(dataclasses.asdict(found), want, rel=0.05, abs=1e-4)

    report, stored = json.loads(Path("report.json").read_text()), stored_json("small.report.json")
    assert leaves(stored).keys() <= leaves(report).keys()
    # Times vary, and a value on the edge of a bar may fall on either side.
    del stored["seconds"]
    for layer in stored["layers"]:
        del layer["seconds"], layer["operand"]["counts"]
    assert_contains(report, stored | {"simulated": want["simulated"]}, rel=0.05, abs=1e-4)
