"""A precision plan, as the roundings that training applies and that an int8 file records."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy "bfloat16".
import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..frontend.flatten import FlatGraph
from ..ir.grids import Grid
from ..precision.layers import Layers
from ..precision.plan import STORAGE, Plan
from ..precision.ranges import scale_and_zero_point
from ..precision.weights import quantize_weights
from ..support.names import claim_name
from .network import NAME_SUFFIX, PRODUCTS, Network
from .worker import Arrays

Rounding = str | Grid  # a 16-bit type, or 8-bit steps
DOMAIN = "tvmprec"  # of the nodes that round. No file that is written has them.


class Simulation:
    """Without a plan nothing is rounded."""

    def __init__(self, network: Network, avoid_saturation: bool = False) -> None:
        self._network, self._avoid_saturation = network, avoid_saturation
        # By a node's first output, and the position of its input.
        self._reads: dict[tuple[str, int], Rounding] = {}
        self._weights: dict[str, tuple[str, onnx.NodeProto]] = {}  # a precision, and a reader
        self._means: list[tuple[onnx.NodeProto, np.ndarray]] = []  # of the channels that it reads

    def follow(self, plan: Plan, layers: Layers) -> None:
        """Products read their operands rounded, and so do residuals that are only stored small."""
        network, graph = self._network, layers.graph
        variables = graph.by_name()

        def precision_of(layer: str | None) -> str:
            return plan.layers[layer].precision if layer in plan.layers else "fp32"

        def rounding(tensor: str, precision: str) -> Rounding:
            if precision != "int8":
                return STORAGE[precision]
            return Grid(*scale_and_zero_point(*plan.tensors[tensor].range))

        sources: dict[str, Rounding] = {}
        precisions = {
            x.output[0]: precision_of(graph.layers.get(x.output[0])) for x in network.nodes
        }
        for node in network.nodes:
            precision = precisions[node.output[0]]
            if precision == "fp32" or node.op_type not in PRODUCTS:
                continue
            layer = layers[graph.layers[node.output[0]]]
            if layer.product is None or node.input[1] not in network.arrays:
                continue
            how = rounding(layer.operands[0].name, precision)
            self._reads[node.output[0], 0] = how
            self._weights.setdefault(node.input[1], (precision, node))
            if precision == "int8" and _has_plain_bias(node, network):
                source = plan.tensors[graph.operands(layer.product)[0].name]
                self._means += [(node, np.array(source.means, "float32"))] if source.means else []
            readers = layers.readers.get(variables.get(node.input[0]), [])
            if {precision_of(reader) for reader in readers} == {precision}:
                sources[node.input[0]] = how
        for node in network.nodes:
            for at, name in enumerate(node.input):
                if name in sources and precisions[node.output[0]] != "fp32":
                    self._reads.setdefault((node.output[0], at), sources[name])

    @property
    def can_overflow(self) -> bool:
        return "float16" in self._reads.values()

    def rounded(self, arrays: Arrays, scales: Arrays) -> Arrays:
        """The weights that a pass computes with. It updates the int8 `scales`.

        A scale only grows, and only if it must, since any change rounds all its weights anew.
        Biases are corrected for the rounding, as `compile` does.
        """
        rounded = dict(arrays)
        for name, (precision, node) in self._weights.items():
            weights = arrays[name]
            if precision != "int8":
                with np.errstate(over="ignore"):
                    rounded[name] = weights.astype(STORAGE[precision]).astype("float32")
                continue
            axis = _filter_axis(node)
            first = np.moveaxis(weights, axis, 0)
            rows = first.reshape(*first.shape[:2], -1).swapaxes(1, 2)
            is_depthwise = node.op_type == "Conv" and rows.shape[2] == 1
            avoids = self._avoid_saturation and not (is_depthwise and _attribute(node, "group") > 1)
            scales[name] = quantize_weights(rows, True, avoids, scales.get(name)).scales
            step = scales[name].reshape(-1, *[1] * (weights.ndim - 1 - axis))
            rounded[name] = np.rint(weights / step) * step
        for node, means in self._means:
            _, name, bias = node.input
            rounded[bias] = arrays[bias] + _response(node, arrays[name] - rounded[name], means)
        return rounded

    def with_roundings(self) -> onnx.ModelProto:
        """The model, with a node of our own domain wherever an activation is read rounded."""
        editor = _Editor(self._network.with_arrays({}))

        @functools.cache
        def rounded(name: str, how: Rounding) -> str:
            if isinstance(how, str):
                return editor.add("RoundToHalf", [name], f"{name}/rounded", DOMAIN, dtype=how)
            low, high = (float((step - how.zero_point) * how.scale) for step in (0, 255))
            grid = {"low": low, "high": high, "scale": float(how.scale)}
            return editor.add("RoundToGrid", [name], f"{name}/rounded", DOMAIN, **grid)

        editor.reroute(self._reads, rounded)
        return editor.model

    def exported(self, arrays: Arrays, scales: Arrays) -> onnx.ModelProto:
        """QuantizeLinear and DequantizeLinear record each rounding to int8."""
        rounded = self.rounded(arrays, scales)
        biases = {node.input[2]: rounded[node.input[2]] for node, _ in self._means}
        editor = _Editor(self._network.with_arrays(arrays | biases))
        reads: dict[tuple[str, int], Grid | int] = {
            place: how for place, how in self._reads.items() if isinstance(how, Grid)
        }
        for node in self._network.nodes:
            if node.op_type in PRODUCTS and node.input[1] in scales:
                reads[node.output[0], 1] = _filter_axis(self._weights[node.input[1]][1])

        @functools.cache
        def quantized(name: str, how: Grid | int) -> str:
            if isinstance(how, Grid):
                scale, zero = np.array(how.scale, "float32"), np.array(how.zero_point, "uint8")
            else:
                scale, zero = scales[name], np.zeros(len(scales[name]), "int8")
            axis = None if isinstance(how, Grid) else how
            grid = [editor.store(scale, f"{name}/scale"), editor.store(zero, f"{name}/zero_point")]
            steps = editor.add("QuantizeLinear", [name, *grid], f"{name}/quantized", axis=axis)
            return editor.add("DequantizeLinear", [steps, *grid], f"{name}/dequantized", axis=axis)

        editor.reroute(reads, quantized)
        return editor.model


def _attribute(node: onnx.NodeProto, name: str) -> int:
    return next((x.i for x in node.attribute if x.name == name), 0)


def _filter_axis(node: onnx.NodeProto) -> int:
    return 0 if node.op_type == "Conv" or _attribute(node, "transB") else 1


def _has_plain_bias(node: onnx.NodeProto, network: Network) -> bool:
    is_scaled = any(x.name in ("alpha", "beta") and x.f != 1 for x in node.attribute)
    filters = network.arrays[node.input[1]].shape[_filter_axis(node)]
    bias = network.arrays.get(node.input[2]) if node.input[2:] else None
    return not is_scaled and bias is not None and bias.shape[-1:] == (filters,)


def _response(node: onnx.NodeProto, weights: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Each filter's, to an input that is constant in each channel."""
    first = np.moveaxis(weights, _filter_axis(node), 0)
    groups, channels = _attribute(node, "group") or 1, first.shape[1]
    grouped = first.reshape(groups, len(first) // groups, channels, -1)
    return np.einsum("gfct,gc->gf", grouped, means.reshape(groups, channels)).reshape(-1)


class _Editor:
    """Puts nodes ahead of their readers. Whatever is there keeps its name."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self._taken = FlatGraph(model).names | {node.name for node in model.graph.node}
        self._nodes: list[onnx.NodeProto] = []

    def add(
        self, op: str, inputs: list[str], name: str, domain: str | None = None, **attributes: Any
    ) -> str:
        name = claim_name(name, self._taken, NAME_SUFFIX)
        self._nodes.append(helper.make_node(op, inputs, [name], name, domain=domain, **attributes))
        return name

    def store(self, array: np.ndarray, name: str) -> str:
        name = claim_name(name, self._taken, NAME_SUFFIX)
        self.model.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def reroute(self, reads: Mapping[tuple[str, int], object], through: Callable[..., str]) -> None:
        for node in self.model.graph.node:
            for at, name in enumerate(node.input):
                if (node.output[0], at) in reads:
                    node.input[at] = through(name, reads[node.output[0], at])
            self._nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
        del self.model.graph.node[:]
        self.model.graph.node.extend(self._nodes)
