"""Limits on how far subgraphs and local functions nest, checked before anything is expanded."""

from collections.abc import Iterator

import onnx

from ..support.errors import Error
from .node import name_of

MOST_NESTING = 16
MOST_FUNCTION_NESTING = 32
MOST_NODES = 500_000

Body = onnx.GraphProto | onnx.FunctionProto


def subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for a in node.attribute for graph in ([a.g] if a.HasField("g") else a.graphs)]


def graphs_in(model: onnx.ModelProto) -> Iterator[Body]:
    waiting: list[Body] = [model.graph, *model.functions]
    while waiting:
        yield (graph := waiting.pop())
        waiting += [inner for node in graph.node for inner in subgraphs_of(node)]


def check_nesting(model: onnx.ModelProto) -> None:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    measured: dict[tuple[object, int, int], int] = {}

    def count(graph: Body, depth: int, calls: int) -> int:
        """How many nodes it has once its functions are inlined."""
        total = 0
        for node in graph.node:
            key, bodies = (node.domain, node.op_type, node.overload), subgraphs_of(node)
            if bodies and depth == MOST_NESTING:
                raise Error(
                    f"Node {name_of(node)!r} lies in over {MOST_NESTING} nested subgraphs. "
                    "Flatten them."
                )
            total += sum(count(body, depth + 1, calls) for body in bodies)
            if key in functions and (key, depth, calls) not in measured:
                if calls == MOST_FUNCTION_NESTING:
                    raise Error(
                        f"The function {node.op_type!r} is recursive, or lies in over "
                        f"{MOST_FUNCTION_NESTING} nested functions. Export the model without them."
                    )
                measured[key, depth, calls] = count(functions[key], depth, calls + 1)
            total += max(1, measured.get((key, depth, calls), 1))
            if total > MOST_NODES:
                raise Error(
                    f"The model has over {MOST_NODES} nodes with its functions inlined, as of "
                    f"node {name_of(node)!r}. Compile it in parts."
                )
        return total

    count(model.graph, 0, 0)
