"""One ordered list of nodes, from a graph with local functions and branches."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx
import onnx.inliner

from ..errors import Error
from .model import ONNX_DOMAINS
from .node import name_of

MOST_NESTING = 16


@dataclass(frozen=True)
class FlatNode:
    """An If reads its condition, the results of its first branch, then those of its second."""

    proto: onnx.NodeProto
    # The branches that it lies in: each condition's name, and the value that leads here.
    conditions: tuple[tuple[str, bool], ...] = ()


def is_branch(node: onnx.NodeProto) -> bool:
    return node.op_type == "If" and node.domain in ONNX_DOMAINS


class FlatGraph:
    def __init__(self, model: onnx.ModelProto) -> None:
        if model.functions:
            try:
                model = onnx.inliner.inline_local_functions(model, convert_version=True)
            except (RuntimeError, ValueError, onnx.checker.ValidationError) as cause:
                raise Error(
                    f"Cannot inline the model's functions: {cause}. Export it without them."
                ) from None
        graph = model.graph
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self.nodes: list[FlatNode] = []
        self.names = {*self.weights, *(value.name for value in graph.input)}
        for node in graph.node:
            if twice := self.names.intersection(filter(None, node.output)):
                raise Error(
                    f"Node {name_of(node)!r} writes {min(twice)!r} again. Export the model again."
                )
            self.names.update(node.output)
        self._add(graph.node, {}, ())

    def needed(self, outputs: Sequence[str]) -> list[FlatNode]:
        """The nodes that the outputs depend on, each after its producers."""
        nodes = [node.proto for node in self.nodes]
        producers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
        done: dict[int, bool] = {}
        stack, order = [producers[name] for name in reversed(outputs) if name in producers], []
        while stack:
            at = stack[-1]
            if at in done:
                order += [] if done[at] else [at]
                done[stack.pop()] = True
                continue
            done[at] = False
            for source in [producers[n] for n in reversed(nodes[at].input) if n in producers]:
                if done.get(source) is False:
                    raise Error(
                        f"Node {name_of(nodes[at])!r} is on a cycle. Export the model again."
                    )
                stack.append(source)
        in_order = all(producers.get(name, -1) < at for at in order for name in nodes[at].input)
        return [self.nodes[at] for at in (sorted(order) if in_order else order)]

    def _add(
        self,
        nodes: Sequence[onnx.NodeProto],
        renamed: dict[str, str],
        conditions: tuple[tuple[str, bool], ...],
    ) -> None:
        for original in nodes:
            node = original
            if renamed or is_branch(node):
                node = onnx.NodeProto()
                node.CopyFrom(original)
                node.input[:] = [renamed.get(name, name) for name in original.input]
                node.output[:] = [renamed.get(name, name) for name in original.output]
            if is_branch(node):
                self._open(node, renamed, conditions)
            self.nodes.append(FlatNode(node, conditions))

    def _open(
        self, node: onnx.NodeProto, outer: dict[str, str], conditions: tuple[tuple[str, bool], ...]
    ) -> None:
        if len(conditions) == MOST_NESTING:
            raise Error(
                f"Node {name_of(node)!r} lies in over {MOST_NESTING} nested Ifs. Flatten them."
            )
        branches = {attribute.name: attribute.g for attribute in node.attribute}
        for name, taken in (("then_branch", True), ("else_branch", False)):
            branch = branches.get(name)
            if branch is None or len(branch.output) != len(node.output) or not node.input:
                raise Error(
                    f"Node {name_of(node)!r} (If) has no valid {name}. Export the model again."
                )
            own = [t.name for t in branch.initializer] + [
                n for x in branch.node for n in x.output if n
            ]
            renamed = outer | {name: self._unused(name) for name in own}
            self.weights.update((renamed[tensor.name], tensor) for tensor in branch.initializer)
            self._add(branch.node, renamed, (*conditions, (node.input[0], taken)))
            node.input.extend(renamed.get(value.name, value.name) for value in branch.output)
        del node.attribute[:]

    def _unused(self, name: str) -> str:
        """Two branches may use the same name."""
        while name in self.names:
            name += "'"
        self.names.add(name)
        return name
