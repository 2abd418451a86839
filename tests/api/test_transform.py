"""The Relax passes, in a pipeline that ends in TVM's stock build and VM."""

from collections import Counter

import numpy as np
import pytest
import tvm
from tvm import ir, relax
from tvm.relax import op

import tvmprec
from examples import relax_pipeline
from tests.support.graphs import TOLERANCE, relative_error, weights
from tvmprec import transform
from tvmprec.ir.graph import Graph, array_of, dtype_of, is_constant

U, V = (weights(16, 16, seed=seed).astype("float32") for seed in (0, 1))
X = np.random.default_rng(0).normal(size=(8, 16)).astype("float32")
MATRIX = relax.TensorType(X.shape, "float32")
LOWERED = ["bf16", "fp16", "int8"]


def module_of(body, builder=None, **types):
    builder = builder or relax.BlockBuilder()
    params = [relax.Var(name, kind) for name, kind in (types or {"x": MATRIX}).items()]
    with builder.function("main", params):
        builder.emit_func_output(body(builder, *params))
    return builder.get()


def lowered(module, precision, samples=({"x": X},), **options):
    module = transform.Simplify(precision)(module)
    plan = transform.make_plan(module, precision, calibration=samples)
    module = transform.ChannelsLast()(transform.LowerPrecision(plan, **options)(module))
    relax.analysis.well_formed(module)
    return module, plan


def runner(module):
    main = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
    return lambda *arrays: main(*(tvm.runtime.tensor(np.asarray(x)) for x in arrays))


def assert_close(got, want, precision):
    error = relative_error(got.numpy(), want)
    assert error <= TOLERANCE[precision] and (error > 1e-5 or precision == "fp32")


def assert_nothing_is_narrowed_twice(module):
    graph = Graph(module["main"])
    narrowed = [
        graph.operands(var)[0]
        for var in graph.values
        if graph.op(var) in ("astype", "quantize") and dtype_of(var) != "float32"
    ]
    assert set(Counter(narrowed).values()) == {1}
    assert not {graph.op(x) for x in narrowed} & {"astype", "dequantize"}


def test_the_example_runs(capsys):
    relax_pipeline.main()
    lines = dict(line.split() for line in capsys.readouterr().out.splitlines())
    assert [lines[name] for name in ("stem", "body", "head")] == ["fp16", "int8", "int8"]
    assert 0 < float(lines["error"]) < TOLERANCE["int8"]


@pytest.mark.parametrize(("precision", "stored"), [("bf16", "bfloat16"), ("fp16", "float16")])
def test_weights_are_stored_lowered_or_cast_in_the_graph(precision, stored):
    source, got = module_of(lambda _, x: op.matmul(x, relax.const(U))), []
    for cast_weights, expected in ((False, stored), (True, "float32")):
        module, _ = lowered(source, precision, cast_weights=cast_weights)
        graph = Graph(module["main"])
        constants = [x for var in graph.values for x in graph.operands(var) if is_constant(x)]
        assert list(map(dtype_of, constants)) == [expected]
        got.append(runner(module)(X))
        assert_close(got[-1], X @ U, precision)
    np.testing.assert_array_equal(array_of(constants[0]), U)
    np.testing.assert_array_equal(got[0].numpy(), got[1].numpy())


@pytest.mark.parametrize("precision", LOWERED)
def test_casts_reach_through_nested_tuples_and_sub_functions(precision):
    builder = relax.BlockBuilder()
    pair = relax.Var("pair", relax.TupleType([MATRIX, relax.TupleType([MATRIX, MATRIX])]))
    with builder.function("inner", [pair]):
        y = op.matmul(pair[0], relax.const(U))
        inner = builder.emit_func_output(ir.Tuple([y, op.matmul(pair[1][1], relax.const(V))]))

    def body(builder, x):
        first = builder.emit(inner(ir.Tuple([x, ir.Tuple([x, x])])))
        second = builder.emit(inner(ir.Tuple([first[0], first])))
        return ir.Tuple([second, ir.Tuple([first[0]])])

    module, plan = lowered(module_of(body, builder), precision)
    (a, b), (c,) = runner(module)(X)
    for got, want in ((a, X @ U @ U), (b, X @ V @ V), (c, X @ U)):
        assert_close(got, want, precision)
    assert [layer.precision for layer in plan.layers.values()] == [precision] * 4
    assert_nothing_is_narrowed_twice(module)


@pytest.mark.parametrize("precision", LOWERED)
def test_casts_reach_into_both_branches(precision):
    def body(builder, x, flag):
        chosen = relax.If(flag, op.matmul(x, relax.const(U)), op.matmul(x, relax.const(V)))
        return op.matmul(builder.emit(chosen), relax.const(U))

    source = module_of(body, x=MATRIX, flag=relax.TensorType((), "bool"))
    samples = [{"x": X, "flag": np.array(flag)} for flag in (True, False)]
    module, plan = lowered(source, precision, samples)
    run = runner(module)
    assert_close(run(X, True), X @ U @ U, precision)
    assert_close(run(X, False), X @ V @ U, precision)
    assert {layer.precision for layer in plan.layers.values()} == {precision}
    assert_nothing_is_narrowed_twice(module)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_batch_norm_is_folded_and_a_split_is_looked_through(precision):
    image, rng = X.reshape(1, 2, 8, 8), np.random.default_rng(0)
    parameters = list(map(relax.const, rng.uniform(0.5, 1, (4, 4)).astype("float32")))

    def body(builder, x):
        y = op.nn.conv2d(x, relax.const(weights(4, 2, 3, 3), "float32"))
        y = builder.emit(op.nn.batch_norm(y, *parameters, axis=1, training=False))[0]
        parts = builder.emit(op.split(op.nn.relu(y), [1], axis=1))
        return op.nn.conv2d(parts[1], relax.const(weights(4, 3, 1, 1), "float32"))

    source = module_of(body, x=relax.TensorType(image.shape, "float32"))
    module, plan = lowered(source, precision, [{"x": image}])
    assert_close(runner(module)(image), runner(source)(image).numpy(), precision)
    graph = Graph(module["main"])
    assert not {"batch_norm", "divide", "sqrt"} & set(map(graph.op, graph.values))
    assert len(plan.layers) == 3


def test_int8_is_refused_on_another_layout():
    image, kernel = X.reshape(1, 4, 8, 4), relax.const(weights(4, 4, 4, 4), "float32")
    source = module_of(
        lambda _, x: op.nn.conv2d(x, kernel, data_layout="NHWC", kernel_layout="HWIO"),
        x=relax.TensorType(image.shape, "float32"),
    )
    with pytest.raises(tvmprec.Error, match="ConvertLayout"):
        lowered(source, "int8", [{"x": image}])


def test_what_the_passes_cannot_handle_is_refused():
    plain = module_of(lambda _, x: op.matmul(x, relax.const(U)))
    _, plan = lowered(plain, "fp16", None)
    simplified = transform.Simplify()(plain)
    other = transform.Simplify()(module_of(lambda b, x: b.emit(op.nn.relu(x), "other")))
    dynamic = module_of(lambda _, x: op.abs(x), x=relax.TensorType(ndim=2, dtype="float32"))
    for action, message in [
        (lambda: transform.make_plan(plain, "fp16"), "Simplify first"),
        (lambda: transform.LowerPrecision(plan)(plain), "Simplify first"),
        (lambda: transform.LowerPrecision(plan)(other), "no layer"),
        (lambda: transform.make_plan(simplified, "int8"), "needs calibration"),
        (lambda: transform.Simplify()(dynamic), "'x'.*static shape"),
        (lambda: transform.Simplify()(tvm.IRModule()), "'main'"),
    ]:
        with pytest.raises(tvmprec.Error, match=message):
            action()


def test_an_override_that_needs_a_split_must_reach_simplify():
    source = module_of(lambda _, x: op.nn.relu(op.matmul(x, relax.const(U))))
    overrides = {"op:relu": "fp32"}
    with pytest.raises(tvmprec.Error, match="same precision and overrides"):
        transform.make_plan(transform.Simplify()(source), "fp16", overrides=overrides)
    simplified = transform.Simplify("fp16", overrides)(source)
    plan = transform.make_plan(simplified, "fp16", overrides=overrides)
    assert [layer.precision for layer in plan.layers.values()] == ["fp16", "fp32"]


def test_a_variable_of_a_dataflow_block_can_become_a_result():
    def body(builder, x):
        with builder.dataflow():
            inner = builder.emit(op.nn.relu(op.matmul(x, relax.const(U))), "inner")
            return builder.emit_output(builder.emit(op.negative(inner)))

    relax.analysis.well_formed(transform.ChannelsLast()(module_of(body)))
    module = relax.transform.CanonicalizeBindings()(transform.Simplify()(module_of(body)))
    module = transform.LowerPrecision(transform.make_plan(module, "fp32"), outputs=["inner"])(
        module
    )
    assert_close(runner(module)(X)[0], np.maximum(X @ U, 0), "fp32")


def test_mistakes_with_the_passes_are_refused():
    module, plan = lowered(module_of(lambda _, x: op.matmul(x, relax.const(U))), "bf16", None)
    with pytest.raises(tvmprec.Error, match="has been applied"):
        transform.LowerPrecision(plan)(module)
    with pytest.raises(tvmprec.Error, match=r"Plan\.load"):
        transform.LowerPrecision("plan.json")
    rows = relax.TensorType((tvm.tirx.Var("n", "int64"), 16), "float32")
    with pytest.raises(tvmprec.Error, match="static shape"):
        transform.ChannelsLast()(module_of(lambda _, x: op.negative(x), x=rows))
