"""Where variables came from is recorded, whatever they are called."""

import tvm

from tests.support import graphs
from tests.support.graphs import weights
from tests.support.modules import graph_of, imported
from tvmprec.passes.assign_layers import AssignLayers
from tvmprec.passes.channels_last import ChannelsLast


def model(input_name="x"):
    text = "g (float[1,8,4,4] x) => (float[] y) { c = Conv(x, w, b) y = Relu(c) }"
    made = graphs.model(text, w=weights(8, 8, 1, 1), b=weights(8))
    made.graph.input[0].name = made.graph.node[0].input[0] = input_name
    made.graph.node[0].name = "first"
    return made


def test_a_helper_has_the_node_and_the_layer_of_what_it_serves():
    graph = graph_of(imported(model(), AssignLayers(), ChannelsLast()))
    (conv,) = [var for var in graph.values if graph.op(var) == "conv2d"]
    assert conv.name != "c"
    assert graph.sources[conv.name][:3] == ("first", "c", "first")


def test_a_name_that_looks_like_a_helpers_is_only_a_name():
    graph = graph_of(imported(model("y#7"), AssignLayers(), ChannelsLast()))
    (moved,) = graph.users[graph.params[0]]
    assert (graph.layer(graph.params[0]), graph.layer(moved)) == (None, None)


def test_provenance_survives_saving_the_module():
    module = imported(model(), AssignLayers())
    before, after = graph_of(module), graph_of(tvm.ir.load_json(tvm.ir.save_json(module)))
    assert (after.sources, after.origins) == (before.sources, before.origins)
    assert after.origins["first"].op == "Conv"
