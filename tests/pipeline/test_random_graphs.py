"""Seeded random graphs against ONNX Runtime. TVMPREC_SEEDS=100:400 runs other seeds."""

import os
import re
from contextlib import suppress

import numpy as np
import pytest

import tvmprec
from tests.support import graphs, quantized
from tests.support.guarded import Guarded
from tests.support.random_graph import RandomGraph
from tests.support.ranged import feed_for

SEEDS = range(*map(int, os.environ.get("TVMPREC_SEEDS", "15").split(":")))
PRECISIONS = ("fp32", "fp32", "bf16", "fp32", "int8")
# A dozen layers may amplify rounding. A misplaced element gives an error near 1.
TOLERANCE = {"fp32": 1e-4, "bf16": 5e-2, "int8": 0.25}
FORMS = ("QDQ", "QOperator", "QDQ", "dynamic")


def assert_close(got, want, precision, name):
    assert got.shape == want.shape
    # A result may be small only because its terms cancel.
    size = max(np.linalg.norm(want), 0.3 * want.size**0.5)
    assert np.linalg.norm(got - want) <= TOLERANCE[precision] * size, name


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed, tmp_path):
    graph, precision = RandomGraph(seed), PRECISIONS[seed % len(PRECISIONS)]
    model = graph.model()
    samples = graphs.random_samples(model)
    overrides = graph.overrides() if precision != "fp32" and seed % 2 else None
    report = tvmprec.compile(
        model, tmp_path / "model.so", precision=precision, calibration=samples, overrides=overrides
    )
    results = graphs.results(report.library, samples), graphs.reference(model, samples)
    for output, got, want in zip(model.graph.output, *results, strict=True):
        assert_close(got, want, precision, output.name)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_with_ranges(seed, tmp_path):
    graph = RandomGraph(seed + 20_000, has_ranges=True)
    model, precision = graph.model(), PRECISIONS[seed % len(PRECISIONS)]
    inputs, ranges = {x: graph.named_shape(x) for x in graph.inputs}, graph.ranges
    runs = [{name: int(size) for (size, _), name in graph.axis_names.items()}]
    runs += [{name: getattr(x, end) for name, x in ranges.items()} for end in ("high", "low")]
    runs += [{k: graph.random.randint(x.low, x.high) for k, x in ranges.items()} for _ in range(3)]
    samples, wanted = [], []
    for number, sizes in enumerate(runs):
        sample = feed_for(inputs, sizes, number)
        with suppress(*[Exception] * bool(number)):  # A graph need not take every size.
            results = graphs.reference(model, [sample])
            if all(x.size for x in results):
                samples.append(sample), wanted.append(results)
    shapes = {x: [ranges.get(n, n) for n in shape] for x, shape in inputs.items()}
    library = Guarded(model, tmp_path, precision=precision, calibration=samples, shapes=shapes)
    for number, (sample, results) in enumerate(zip(samples, wanted, strict=True)):
        try:
            outputs = library.run(sample)
        except tvmprec.Error as error:
            # ONNX Runtime stretches an axis that is 1 only in this run, and lets windows overhang.
            assert number and re.search(r"equal axes.* 1\b|its window needs", str(error))
            continue
        for (name, got), (want,) in zip(outputs.items(), results, strict=True):
            assert_close(got, want, precision, name)


@pytest.mark.parametrize("seed", SEEDS if "TVMPREC_SEEDS" in os.environ else range(8))
def test_random_quantized_graph(seed, tmp_path):
    graph, form = RandomGraph(seed + 10_000, mask=-30.0), FORMS[seed % len(FORMS)]
    original = graph.model()
    samples = graphs.random_samples(original)
    types = graph.pick(("uint8", "int8"), ("uint8", "uint8"), ("int8", "int8"))
    try:
        model = quantized.quantize(original, samples, tmp_path, form, *types, graph.chance(0.5))
    except RuntimeError as error:
        pytest.skip(f"ONNX Runtime cannot quantize this graph: {error}")
    overrides = (
        {f"op:{graph.pick('Add', 'Conv', 'Concat', 'MatMul')}": "fp32"} if seed % 3 == 2 else None
    )
    report = tvmprec.compile(model, tmp_path / "model.so", overrides=overrides)
    results = graphs.results(report.library, samples), quantized.exact_reference(model, samples)
    unrounded = graphs.reference(original, samples)
    for output, got, want, exact in zip(model.graph.output, *results, unrounded, strict=True):
        assert got.shape == want.shape
        # Ties may round either way, which at worst gives other noise of the same size.
        size = max(np.linalg.norm(want), want.size**0.5)
        allowed = 1.5 * np.linalg.norm(want - exact) + TOLERANCE["fp32"] * size
        assert np.linalg.norm(got - want) <= allowed, output.name


@pytest.mark.parametrize("head", ["Conv(x, w)", "Softmax(x)", "Neg(x)"])
def test_a_long_run_of_operations_that_reuse_their_operand_compiles(tmp_path, head):
    steps = [f"a{n} = Max(x{n}, x)  x{n + 1} = Min(a{n}, shift)" for n in range(8)]
    steps += [f"a{n} = Add(x{n}, shift)  x{n + 1} = Tanh(a{n})" for n in range(8, 14)]
    text = f"g (float[1,8,1,8] x) => (float[1,8,1,8] x14) {{ x0 = {head} {' '.join(steps)} }}"
    constants = {"shift": graphs.weights(8), "w": graphs.weights(8, 8, 1, 1)}
    graphs.check(graphs.model(text, **constants), tmp_path, tolerance=1e-5)
