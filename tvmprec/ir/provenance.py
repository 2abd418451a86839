"""Which ONNX node each variable came from. The record travels in the function's attributes."""

import ast
import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import onnx

from .graph import Graph, stem

ORIGINS_ATTRIBUTE = "tvmprec.origins"


@dataclass(frozen=True)
class Origin:
    name: str
    op: str
    outputs: tuple[str, ...]
    # PyTorch's module paths, where its exporter keeps them out of the name.
    scopes: tuple[str, ...] = ()
    stored: str | None = None  # "fp16" or "bf16", where the model itself computes in 16 bits

    @staticmethod
    def of(node: onnx.NodeProto, name: str) -> "Origin":
        metadata = {entry.key: entry.value for entry in node.metadata_props}
        try:
            scopes = [s for s in ast.literal_eval(metadata["pkg.torch.onnx.name_scopes"]) if s]
        except (KeyError, SyntaxError, TypeError, ValueError, MemoryError, RecursionError):
            scopes = []
        return Origin(name, node.op_type, tuple(filter(None, node.output)), tuple(map(str, scopes)))


class Origins:
    def __init__(self, nodes: Sequence[Origin]) -> None:
        self.nodes: dict[str, Origin] = {}
        for node in nodes:
            name = node.name
            while name in self.nodes:  # ONNX does not insist on distinct node names.
                name = f"{name} ({node.outputs[0] if node.outputs else len(self.nodes)})"
            self.nodes[name] = replace(node, name=name)
        self._by_output = {name: node for node in self.nodes.values() for name in node.outputs}

    @staticmethod
    def of(graph: Graph) -> "Origins":
        """In a function from another frontend, each variable stands for a node of its name."""
        if text := graph.func.attrs.get(ORIGINS_ATTRIBUTE):
            rows = json.loads(text)
            return Origins([Origin(name, op, tuple(a), tuple(b), c) for name, op, a, b, c in rows])
        return Origins([Origin(var.name, graph.op(var), (var.name,)) for var in graph.values])

    def to_json(self) -> str:
        return json.dumps([astuple(node) for node in self.nodes.values()])

    def of_variable(self, name: str) -> Origin:
        return self._by_output.get(stem(name, self._by_output) or "") or Origin(name, "", (name,))
