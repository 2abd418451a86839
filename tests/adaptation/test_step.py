"""The passes that make a step."""

import pytest

import tvmprec
from tests.support.training import shifted_samples, small_cnn
from tvmprec.adaptation.network import Network
from tvmprec.ir.graph import Graph
from tvmprec.ir.passes import watching
from tvmprec.ir.verifier import problems


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    """After each pass. The step is the last library that is built."""
    found, output = {}, tmp_path_factory.mktemp("step") / "out.onnx"
    data = {"x": shifted_samples()["x"]}
    with watching(found.__setitem__):
        tvmprec.adapt(small_cnn(), output, data=data, steps=1, precision="int8")
    return found


def operators(module):
    graph = Graph(module["main"])
    return set(map(graph.op, graph.values))


def test_training_operators_last_until_their_pass(modules):
    own = {"trainable_batch_norm", "straight_through_round"}
    assert own <= operators(modules["Import"])
    assert "negative" not in operators(modules["Import"])
    assert own & operators(modules["Differentiate"]) == {"straight_through_round"}
    assert not {*own, "conv2d"} & operators(modules["LowerTraining"])
    assert "packed_conv" in operators(modules["LowerTraining"])


@pytest.mark.parametrize(
    "name", ["AttachLoss", "ExpandBatchNorm", "Differentiate", "LowerTraining"]
)
def test_each_pass_satisfies_the_verifier(modules, name):
    assert not list(problems(modules[name]))


def test_a_new_tensor_avoids_a_taken_name_as_checkpoints_expect():
    net = small_cnn()
    net.graph.node[0].output[0] = net.graph.node[1].input[0] = "conv2/bias"
    assert "conv2/bias_" in Network(net, None, quantizes=True).arrays
