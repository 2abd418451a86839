"""The model and its loss in Relax, for one rank's share of a batch, with the weights as inputs."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import onnx
import tvm
from onnx import helper
from tvm import ir, relax
from tvm.relax import op

from ..frontend.importer import import_model
from ..frontend.node import name_of
from ..ir.graph import Expr, Graph, Var, constant, shape_of
from ..ir.rewriting import Rewriter
from ..passes.channels_last import ChannelsLast
from ..passes.pad_thin_inputs import PadThinInputs
from ..runtime.info import TensorInfo
from ..support.errors import Error, shape_text
from ..support.progress import Progress
from . import worker
from .gradients import check_gradients, differentiate
from .kernels import Kernels
from .lowering import lowered
from .network import Network, Norm, tensors_of
from .simulation import Rounding, Simulation

# They mix along an axis and keep its extent.
_ALONG_AN_AXIS = ("Hardmax", "LayerNormalization", "LogSoftmax", "LpNormalization", "Softmax")


@dataclass(frozen=True)
class Loss:
    """Softmax cross-entropy, unless `powers` gives each output's mean sum of squares."""

    powers: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Pass:
    share: int  # samples on each rank, with padding
    ranks: int
    batch_statistics: bool
    loss: Loss | None  # without one there is no backward pass


def check_trainable(network: Network, loss: Loss) -> None:
    forward = _Forward(network, Simulation(network), Pass(network.batch, 1, False, loss), Kernels())
    graph = Graph(forward.finish()[0])
    check_gradients(graph, graph.outputs[0], _named(graph, network.trainable))


def build(network: Network, simulation: Simulation, spec: Pass, progress: Progress) -> bytes:
    kernels = Kernels()
    with progress.step("Rewriting the graph"):
        func, outputs = _Forward(network, simulation, spec, kernels).finish()
        module = PadThinInputs()(ChannelsLast(any_weights=True)(tvm.IRModule({"main": func})))
        func = module["main"]
        if spec.loss is not None:
            graph = Graph(func)
            scale, *weights = _named(graph, [worker.LOSS_SCALE, *network.trainable])
            func, trained = differentiate(graph, kernels, weights, scale)
            outputs += [worker.GRADIENT + weight.name for weight in trained]
        func = lowered(Graph(func), kernels)
    return kernels.library(func, outputs, progress)


def _named(graph: Graph, names: list[str]) -> list[Var]:
    params = {param.name: param for param in graph.params}
    return [params[name] for name in names]


def _number(value: float) -> Expr:
    return constant(value, "float32")


class _Forward(Rewriter):
    """Batch norm and rounding go through the importer as stand-ins, which are replaced here."""

    def __init__(
        self, network: Network, simulation: Simulation, spec: Pass, kernels: Kernels
    ) -> None:
        self._network, self._spec, self._kernels = network, spec, kernels
        model, roundings = simulation.with_stand_ins()
        for node in model.graph.node:
            if network.is_norm(node):
                node.CopyFrom(helper.make_node("Neg", node.input[:1], node.output[:1], node.name))
        super().__init__(self._imported(model))
        self._params = {param.name: param for param in self.graph.params}
        self._statistics: dict[str, Expr] = {}
        self._stand_ins: dict[str, Callable[[Expr], Expr]] = {
            **{name: functools.partial(_rounded, how) for name, how in roundings.items()},
            **{norm.output: functools.partial(self._normalized, norm) for norm in network.norms},
        }

    def _imported(self, model: onnx.ModelProto) -> Graph:
        network, share = self._network, self._spec.share
        floats = {name: array.shape for name, array in network.arrays.items()}
        floats |= {worker.SHARES: (share,), worker.LOSS_SCALE: (1,)}
        for name, shape in network.results.items() if self._spec.loss else ():
            floats[worker.TARGET + name] = (share, *shape[1:])
        inputs = [
            *(TensorInfo(x.name, x.dtype, (share, *x.shape[1:])) for x in network.inputs),
            *(TensorInfo(name, "float32", shape) for name, shape in floats.items()),
            TensorInfo(worker.HOOK, "uint64", (1,)),
        ]
        _free_the_batch(model, network, share)
        outputs = list(network.results) if self._spec.loss else [x.output for x in network.norms]
        try:
            graph = Graph(import_model(model, inputs, outputs)["main"])
        except Error as error:
            raise _fixed_batch(share, str(error)) from None
        _check_samples_stay_apart(graph, network, share)
        return graph

    def rewrite(self, var: Var) -> Expr:
        if var.name in self._stand_ins:
            return self._stand_ins[var.name](self.new(self.graph.operands(var)[0]))
        return super().rewrite(var)

    def finish(self) -> tuple[relax.Function, list[str]]:
        """With the names of its outputs."""
        self.run()
        outputs = {}
        if self._spec.loss is not None:
            outputs[worker.LOSS] = self.helper(self._loss(self._spec.loss), worker.LOSS)
        outputs |= {worker.STATISTIC + name: x for name, x in self._statistics.items()}
        result = ir.Tuple(list(outputs.values()))
        return self.function(self.graph.params, result, self.graph.func.attrs), list(outputs)

    def _normalized(self, norm: Norm, x: Expr) -> Expr:
        shape = shape_of(x)
        along = (1, shape[1], *[1] * (len(shape) - 2))
        scale, shift, mean, variance = (
            op.reshape(self._params[name], along)
            for name in (norm.scale, norm.shift, norm.mean, norm.variance)
        )
        if self._spec.batch_statistics:
            # In two passes, since the mean of squares loses a small variance beside a large mean.
            self._statistics[norm.mean] = mean = self._batch_mean(x, shape, norm.output)
            x = self.helper(x - mean, norm.output)
            self._statistics[norm.variance] = variance = self._batch_mean(x * x, shape, norm.output)
        else:
            x = x - mean
        return x * (scale / op.sqrt(variance + _number(norm.epsilon))) + shift

    def _batch_mean(self, x: Expr, shape: tuple[int, ...], serves: str) -> Expr:
        """Of each channel, over the samples of all ranks."""
        pixels = list(range(2, len(shape)))
        x = op.sum(x, [pixels.pop()], True) if pixels else x
        shares = op.reshape(self._params[worker.SHARES], (shape[0], *[1] * (len(shape) - 1)))
        total = self.helper(op.sum(x * shares, [0, *pixels], True), serves)
        if self._spec.ranks > 1:
            total = self._kernels.sum_over_ranks(total, self._params[worker.HOOK])
        return self.helper(total / _number(math.prod(shape[2:])), serves)

    def _loss(self, loss: Loss) -> Expr:
        graph, share, terms = self.graph, self._spec.share, []
        for name, output in zip(self._network.results, graph.outputs, strict=False):
            rows = (share, math.prod(shape_of(output)[1:]))
            target = op.reshape(self._params[worker.TARGET + name], rows)
            if loss.powers:
                error = op.reshape(self.new(output), rows) - target
                each = op.sum(error * error, [1], True) / _number(loss.powers[name])
            else:
                source = graph.viewed(output)
                logits = graph.operands(source)[0] if graph.op(source) == "softmax" else output
                odds = op.nn.log_softmax(op.reshape(self.new(logits), rows), 1)
                each = op.negative(op.sum(odds * target, [1], True))
            terms.append(op.reshape(each, (share,)))
        return op.sum(functools.reduce(op.add, terms) * self._params[worker.SHARES], [0], True)


def _rounded(how: Rounding, x: Expr) -> Expr:
    if isinstance(how, str):
        return op.astype(op.astype(x, how), "float32")
    low, high = (_number((step - how.zero_point) * how.scale) for step in (0, 255))
    scale = _number(how.scale)
    return op.round(op.minimum(op.maximum(x, low), high) / scale) * scale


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
