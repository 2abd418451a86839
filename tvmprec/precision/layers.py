"""What each layer reads and writes, and how well it takes a lower precision."""

from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto

from ..passes import kinds
from ..passes.graph import Expr, Graph, Var, dtype_of, is_constant

# They do not magnify the rounding of their operands.
_GENTLE = kinds.POOLS | kinds.SELECTIONS | {
    *("abs", "add", "gelu", "greater", "less", "maximum", "minimum", "multiply", "negative"),
    *("pad", "relu", "sigmoid", "subtract", "tanh", "where"),
}  # fmt: skip


class Role(Enum):
    WEIGHTED = auto()  # a convolution or matrix product with constant weights
    SELECTION = auto()  # only picks elements, so it can work on the stored type
    GENTLE = auto()
    SENSITIVE = auto()


@dataclass
class Layer:
    name: str
    members: list[Var]
    role: Role
    product: Var | None
    # Float32 activations, each as the tensor whose memory it shares.
    operands: list[Expr]  # that are stored in the layer's precision
    side_operands: list[Expr]  # of the epilogue: those are read as their producer stores them
    results: list[Expr]


class Layers(dict[str, Layer]):
    """By name, in the order that they finish."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        members = defaultdict(list)
        for var in reversed(graph.values):
            members[graph.layer(var) or ""].append(var)
        for name in reversed(members):
            self[name] = self._describe(name, members[name][::-1])
        self.readers: dict[Expr, list[str]] = defaultdict(list)
        for layer in self.values():
            for tensor in (*layer.operands, *layer.side_operands):
                self.readers[tensor].append(layer.name)
        self.outputs = {graph.viewed(output) for output in graph.outputs}
        for layer in self.values():
            layer.results = [v for v in layer.members if v in self.readers or v in self.outputs]

    def producer(self, tensor: Expr) -> str | None:
        return self.graph.layer(tensor) if tensor in self.graph.values else None

    def _describe(self, name: str, members: list[Var]) -> Layer:
        graph = self.graph
        working = [var for var in members if graph.op(var) != "reshape"]
        read = dict.fromkeys(graph.viewed(x) for var in working for x in graph.operands(var))
        floats = [x for x in read if dtype_of(x) == "float32"]
        outside = [x for x in floats if not is_constant(x) and graph.layer(x) != name]
        product = next((var for var in members if kinds.has_weights(graph, var)), None)
        if product is not None:
            source = graph.viewed(graph.operands(product)[0])
            side = [x for x in outside if x != source]
            return Layer(name, members, Role.WEIGHTED, product, [source], side, [])
        ops = {graph.op(var) for var in members}
        only_floats = all(dtype_of(var) == "float32" for var in members)
        if ops <= kinds.SELECTIONS and only_floats and not any(map(is_constant, floats)):
            role = Role.SELECTION
        else:
            role = Role.GENTLE if ops <= _GENTLE else Role.SENSITIVE
        return Layer(name, members, role, None, outside, [], [])
