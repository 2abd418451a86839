"""Imports the model for one rank's share of a batch, with its weights as inputs."""

import functools
import math
from collections.abc import Container

import onnx
import tvm
from onnx import helper
from tvm.relax import op

from ..frontend.importer import import_model
from ..frontend.node import CONVERTERS, Converter, Node, name_of
from ..ir.graph import Expr, Graph, shape_of
from ..runtime.info import TensorInfo
from ..support.errors import Error, InternalError, shape_text
from . import worker
from .network import NORM, Network, tensors_of
from .operators import straight_through_round, trainable_batch_norm
from .simulation import DOMAIN, Simulation

# They mix along an axis and keep its extent.
_ALONG_AN_AXIS = ("Hardmax", "LayerNormalization", "LogSoftmax", "LpNormalization", "Softmax")


def import_forward(
    network: Network, simulation: Simulation, share: int, has_loss: bool
) -> tvm.IRModule:
    """Without a loss, it ends at the batch norms."""
    floats = {name: array.shape for name, array in network.arrays.items()}
    floats |= {worker.SHARES: (share,), worker.LOSS_SCALE: (1,)}
    for name, shape in network.results.items() if has_loss else ():
        floats[worker.TARGET + name] = (share, *shape[1:])
    inputs = [
        *(TensorInfo(x.name, x.dtype, (share, *x.shape[1:])) for x in network.inputs),
        *(TensorInfo(name, "float32", shape) for name, shape in floats.items()),
        TensorInfo(worker.HOOK, "uint64", (1,)),
    ]
    model, norms = simulation.with_roundings(), [norm.output for norm in network.norms]
    _free_the_batch(model, network, share)
    converters: dict[str, Converter] = CONVERTERS | {
        NORM: functools.partial(_batch_norm, set(norms)),
        f"{DOMAIN}.RoundToHalf": _round_to_half,
        f"{DOMAIN}.RoundToGrid": _round_to_grid,
    }
    try:
        module = import_model(model, inputs, [*network.results] if has_loss else norms, converters)
    except InternalError:
        raise
    except Error as error:
        raise _fixed_batch(share, str(error)) from None
    _check_samples_stay_apart(Graph(module["main"]), network, share)
    return module


def _batch_norm(trained: Container[str], node: Node) -> Expr:
    if node.serves not in trained:
        return CONVERTERS[NORM](node)
    node.ignore("momentum", "spatial", "training_mode")  # `Network` has imported it as it is.
    x, *weights = node.tensors()
    return trainable_batch_norm(x, weights, node.attribute("epsilon", 1e-5))


def _round_to_half(node: Node) -> Expr:
    return op.astype(op.astype(node.tensor(), node.attribute("dtype")), "float32")


def _round_to_grid(node: Node) -> Expr:
    low, high, scale = (node.number(node.attribute(name)) for name in ("low", "high", "scale"))
    return straight_through_round(op.minimum(op.maximum(node.tensor(), low), high) / scale) * scale


def _free_the_batch(model: onnx.ModelProto, network: Network, share: int) -> None:
    """Exporters write a fixed batch into each Reshape and Resize."""
    known = network.shapes
    for node in model.graph.node:
        at = {"Reshape": 1, "Resize": 3}.get(node.op_type)
        if at is None or not any(node.input[at:]) or _resizes_some_axes(node):
            continue
        shape = known.get(node.output[0], ())
        if shape[:1] == (network.batch,) and known.get(node.input[0], ())[:1] == shape[:1]:
            name = f"tvmprec:shape:{node.output[0]}"
            wide = [-1 if node.op_type == "Reshape" else share, *shape[1:]]
            model.graph.initializer.append(
                helper.make_tensor(name, onnx.TensorProto.INT64, [len(shape)], wide)
            )
            node.input[at] = name


def _resizes_some_axes(node: onnx.NodeProto) -> bool:
    return any(
        x.name == "axes" or (x.name == "keep_aspect_ratio_policy" and x.s != b"stretch")
        for x in node.attribute
    )


def _check_samples_stay_apart(graph: Graph, network: Network, share: int) -> None:
    """Every tensor must grow with the batch, and keep its axes, whose numbers the nodes hold."""
    variables = tensors_of(graph, network.model)
    for node in network.nodes:
        for name in (x for x in node.output if x in variables and x in network.shapes):
            shape, own = shape_of(variables[name]), network.shapes[name]
            is_first = variables[name] not in graph.outputs or shape[:1] == (share,)
            has_grown = math.prod(shape) * network.batch == math.prod(own) * share
            if not is_first or not has_grown or len(shape) != len(own):
                raise _fixed_batch(share, f"{name!r} has the shape {shape_text(shape)}.")
            if node.op_type in _ALONG_AN_AXIS:
                axis = next((x.i for x in node.attribute if x.name == "axis"), -1)
                if shape[axis] != own[axis]:
                    raise _fixed_batch(share, f"The node {name_of(node)!r} works across them.")


def _fixed_batch(share: int, cause: str) -> Error:
    return Error(
        f"The model does not take {share} separate samples along axis 0. {cause} To adapt it, "
        "export it with a dynamic batch axis."
    )
