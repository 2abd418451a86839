"""Each pass alone: what it makes of a small graph, and that the result is still right."""

import numpy as np
import pytest

from tests.support import graphs
from tests.support.graphs import weights
from tests.support.modules import check_results, graph_of, imported, layers, operators
from tvmprec.ir.graph import Graph, array_of, dtype_of, shape_of
from tvmprec.ir.weights import quantized_weight
from tvmprec.passes.assign_layers import AssignLayers
from tvmprec.passes.channels_last import ChannelsLast
from tvmprec.passes.drop_unread_rows import DropUnreadRows
from tvmprec.passes.fold_affine import FoldAffine
from tvmprec.passes.fold_transposes import FoldTransposes
from tvmprec.passes.fuse_layers import FuseLayers
from tvmprec.passes.lower_precision import LowerPrecision
from tvmprec.passes.merge_projections import MergeProjections, mergeable
from tvmprec.passes.pad_thin_inputs import PadThinInputs
from tvmprec.passes.plain_relax import InlineAttention, WeightsAsDequantize
from tvmprec.passes.recognize_attention import RecognizeAttention
from tvmprec.passes.recognize_gelu import RecognizeGelu
from tvmprec.passes.recognize_quantization import RecognizeQuantization
from tvmprec.passes.share_constants import ShareConstants
from tvmprec.passes.switch_layers import SwitchLayers, switch_name, variant_name
from tvmprec.precision.layers import Layers
from tvmprec.precision.plan import LayerPlan, Plan, TensorPlan

CONVOLUTIONS = graphs.model(
    """g (float[1,3,6,6] x) => (float[] y) {
        c = Conv<pads=[1,1,1,1]>(x, w) s = Mul(c, gain) t = Add(s, shift) r = Relu(t)
        y = Conv(r, v) }""",
    w=weights(8, 3, 3, 3),
    v=weights(4, 8, 1, 1),
    gain=weights(8).reshape(8, 1, 1),
    shift=weights(8, seed=1).reshape(8, 1, 1),
)
STEPS = np.random.default_rng(0).integers(-127, 128, (3, 8, 8)).astype("int8")


def attention(outputs="float[] y", source="x", before="", **constants):
    heads = " ".join(
        f"{n} = MatMul({source}, w{n}) {n}h = Reshape({n}, heads) {n}t = Transpose<perm={to}>({n}h)"
        for n, to in zip("qkv", ("[0,2,1,3]", "[0,2,3,1]", "[0,2,1,3]"), strict=True)
    )
    text = f"""g (float[1,9,8] x, float[9,9] mask) => ({outputs}) {{ {before} {heads}
        s = MatMul(qt, kt) m = Add(s, mask) p = Softmax(m) y = MatMul(p, vt) }}"""
    constants = constants or {f"w{n}": weights(8, 8, seed=at) for at, n in enumerate("qkv")}
    return graphs.model(text, heads=[1, 9, 2, 4], **constants)


def only(module, operator):
    graph = graph_of(module)
    (var,) = [var for var in graph.values if graph.op(var) == operator]
    return graph, var


def test_layers_are_named_after_their_anchor():
    assert layers(imported(CONVOLUTIONS, AssignLayers())) == {
        "c": ["conv2d", "multiply", "add", "relu"],
        "y": ["conv2d"],
    }


def test_a_node_in_another_precision_starts_a_layer_and_a_plan_repeats_that():
    pinned = imported(CONVOLUTIONS, AssignLayers("bf16", {"r": "fp32"}))
    assert list(layers(pinned)) == ["c", "r", "y"]
    assert graph_of(pinned).splits == ["r"]
    plan = Plan("bf16", {}, splits=["r"])
    assert layers(imported(CONVOLUTIONS, AssignLayers(plan=plan))) == layers(pinned)


def test_a_scale_is_folded_into_the_weights_and_its_node_stays_in_the_layer():
    module = imported(CONVOLUTIONS, AssignLayers(), FoldAffine())
    assert operators(module) == ["conv2d", "add", "relu", "conv2d"]
    assert graph_of(module).layers["s"] == "c"
    check_results(module, CONVOLUTIONS)


def test_a_scale_in_another_layer_is_not_folded():
    module = imported(CONVOLUTIONS, AssignLayers("bf16", {"s": "fp32"}), FoldAffine())
    assert "multiply" in operators(module)


def test_channels_stay_last_between_convolutions_and_a_thin_input_is_padded():
    module = imported(CONVOLUTIONS, AssignLayers(), ChannelsLast())
    assert operators(module).count("permute_dims") == 2
    graph, pad = only(padded := PadThinInputs()(module), "pad")
    assert shape_of(pad) == (1, 8, 8, 3)
    assert not any(map(int, graph.values[graph.sole_user(pad)].attrs.padding))
    check_results(padded, CONVOLUTIONS)


def test_transposes_cancel_or_move_into_weights():
    text = """g (float[2,3,4] x) => (float[] a, float[] b) {
        t = Transpose<perm=[0,2,1]>(x) u = Transpose<perm=[0,2,1]>(t) a = Relu(u)
        f = Flatten(t) b = MatMul(f, w) }"""
    model = graphs.model(text, w=weights(12, 5))
    module = imported(model, AssignLayers(), FoldTransposes(int8_weights=True))
    assert "permute_dims" not in operators(module)
    check_results(module, model)


def test_only_the_row_that_is_read_is_computed():
    text = """g (float[1,9,8] x) => (float[] y) {
        m = MatMul(x, w) r = Relu(m) y = Gather<axis=1>(r, i) }"""
    model = graphs.model(text, w=weights(8, 5), i=3)
    module = imported(model, DropUnreadRows())
    assert shape_of(only(module, "matmul")[1]) == (1, 1, 5)
    check_results(module, model)


def test_gelu_is_put_together():
    text = """g (float[4,8] x) => (float[] y) {
        s = Div(x, root2) e = Erf(s) t = Add(e, one) m = Mul(x, t) y = Mul(m, half) }"""
    model = graphs.model(text, one=1.0, half=0.5, root2=2**0.5)
    module = imported(model, AssignLayers(), RecognizeGelu())
    assert operators(module) == ["gelu"]
    check_results(module, model)


def test_attention_becomes_one_operator_and_can_be_written_out_again():
    before = imported(attention())
    module = RecognizeAttention()(before)
    graph, var = only(module, "fused_attention")
    assert [x.name for x in graph.operands(var)] == ["qt", "kt", "vt", "mask"]
    again = graph_of(InlineAttention()(layered := AssignLayers()(module)))
    assert again.by_name().keys() == graph_of(before).by_name().keys()
    assert {again.layers[name] for name in ("qt", "s", "m", "p", "y")} == {"s"}
    check_results(layered, attention())


def test_attention_whose_weights_are_read_elsewhere_is_left_in_pieces():
    module = imported(attention("float[] y, float[] p"), RecognizeAttention())
    assert "fused_attention" not in operators(module)


def test_an_override_inside_attention_opens_it():
    module = imported(attention(), RecognizeAttention(), AssignLayers("bf16", {"p": "fp32"}))
    assert "fused_attention" not in operators(module)
    assert layers(module)["p"] == ["softmax"]
    check_results(module, attention())


def test_projections_merge_unless_their_precisions_differ():
    module = imported(attention(), RecognizeAttention(), AssignLayers())
    assert mergeable(module) == {("q", "k", "v")}
    assert operators(MergeProjections("bf16", {"k": "fp32"})(module)).count("matmul") == 3
    graph, product = only(merged := MergeProjections()(module), "matmul")
    assert (shape_of(product), graph.layers["v"]) == ((1, 9, 24), "q")
    check_results(merged, attention())


def test_an_override_on_a_reshape_does_not_pin_attention_through_a_merged_projection():
    module = imported(attention(), RecognizeAttention(), AssignLayers(), MergeProjections())
    assert Layers(graph_of(module)).pins({"qh": "bf16"}) == {}


def test_each_layer_gets_one_function():
    module = imported(CONVOLUTIONS, AssignLayers(), FuseLayers())
    graph = graph_of(module)
    inner = [Graph(module[call.op]) for call in graph.values.values()]
    assert [len(kernel.values) for kernel in inner] == [4, 1]
    assert [graph.layer(var) for var in graph.values] == ["c", "y"]
    check_results(module, CONVOLUTIONS)


@pytest.mark.parametrize(("precision", "stored"), [("fp16", "float16"), ("int8", "uint8")])
def test_a_plan_narrows_only_what_its_layers_read(precision, stored):
    plan = Plan(precision, {"y": LayerPlan(precision)}, {"r": TensorPlan((0.0, 2.0))})
    module = imported(CONVOLUTIONS, AssignLayers(), LowerPrecision(plan))
    graph = graph_of(module)
    (narrowed,) = [var for var in graph.values if dtype_of(var) == stored]
    assert (graph.operands(narrowed)[0].name, graph.layer(narrowed)) == ("r", "c")
    assert ("quantized_weight" in operators(module)) == (precision == "int8")
    check_results(WeightsAsDequantize()(module), CONVOLUTIONS, graphs.TOLERANCE[precision])


def test_a_switch_picks_between_copies_of_a_layer():
    module = imported(CONVOLUTIONS, AssignLayers(), SwitchLayers([("y", "bf16")]))
    assert graph_of(module).params[-1].name == switch_name(("y", "bf16"))
    assert layers(module)[variant_name("y", "bf16")] == ["conv2d"]
    assert operators(module)[-1] == "where"


def test_two_modules_share_their_weights():
    known = {}
    modules = [imported(CONVOLUTIONS, ShareConstants(known)) for _ in range(2)]
    first, second = (array_of(g.operands(g.by_name()["c"])[1]) for g in map(graph_of, modules))
    assert np.shares_memory(first, second)


def test_roundings_become_fake_quantize_and_a_repeated_one_is_dropped():
    text = """g (float[4,8] x) => (float[] y) {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) t = Transpose(d)
        r = QuantizeLinear(t, s, z) y = DequantizeLinear(r, s, z) }"""
    module = imported(graphs.model(text, s=0.1, z=np.uint8(9)), RecognizeQuantization())
    assert operators(module) == ["fake_quantize", "permute_dims"]


ROUNDED = "xq = QuantizeLinear(x, step, zero) xd = DequantizeLinear(xq, step, zero)"
GRID = {"step": 0.05, "zero": np.uint8(128)}


def test_a_files_integers_stay_integers_through_transposing_folding_and_merging():
    # Even numbers could not be told from their halves once they were floats.
    steps, scales = STEPS // 2 * 2, np.linspace(0.001, 0.002, 8)
    before = " ".join(
        f"d{n} = DequantizeLinear<axis=0>(i{n}, a) w{n} = Transpose(d{n})" for n in "qkv"
    )
    integers = {f"i{n}": own for n, own in zip("qkv", steps, strict=True)}
    model = attention(source="xd", before=f"{ROUNDED} {before}", a=scales, **integers, **GRID)
    passes = RecognizeQuantization(), RecognizeAttention(), AssignLayers(), MergeProjections()
    weight = quantized_weight(*only(imported(model, *passes), "quantized_weight"))
    np.testing.assert_array_equal(weight.steps, np.vstack(steps).T)
    np.testing.assert_array_equal(weight.scales.ravel(), np.tile(scales, 3).astype("float32"))


def test_a_scale_is_folded_into_the_scales_of_quantized_weights():
    text = """g (float[4,8] x) => (float[] y) {
        w = DequantizeLinear<axis=0, block_size=3>(i, a) m = MatMul(x, w) y = Mul(m, gain) }"""
    model = graphs.model(text, 21, i=STEPS[0], a=weights(3, 8), gain=weights(8))
    module = imported(model, AssignLayers(), FoldAffine())
    weight = quantized_weight(*only(module, "quantized_weight"))
    assert (weight.group, weight.bits, "multiply" in operators(module)) == ((3, 1), 8, False)
    np.testing.assert_array_equal(weight.steps, STEPS[0])
    check_results(module, model)


def test_floats_that_were_rounded_are_recognized_behind_a_rounded_input():
    text = f"g (float[4,8] x) => (float[] y) {{ {ROUNDED} y = MatMul(xd, w) }}"
    module = imported(graphs.model(text, w=STEPS[0] * 0.01, **GRID), RecognizeQuantization())
    weight = quantized_weight(*only(module, "quantized_weight"))
    np.testing.assert_allclose(weight.values(), STEPS[0] * 0.01, 1e-6)
