"""One ordered list of nodes, from a graph with local functions and branches."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import onnx
import onnx.inliner
from google.protobuf.message import EncodeError

from ..support.errors import Error, error_text
from ..support.names import claim_name
from .brevity import refusing_briefly
from .nesting import subgraphs_of
from .node import name_of, operator_of


@dataclass(frozen=True)
class FlatNode:
    """An If reads its condition, the results of its first branch, then those of its second."""

    proto: onnx.NodeProto
    # The branches that it lies in: each condition's name, and the value that leads here.
    conditions: tuple[tuple[str, bool], ...] = ()
    # What a loop's body reads from outside: the name in there, and the name here.
    captures: dict[str, str] = field(default_factory=dict)
    declared: tuple[onnx.ValueInfoProto, ...] = ()  # what an If's branches say of their results

    @property
    def reads(self) -> list[str]:
        return [*self.proto.input, *self.captures.values()]


def is_branch(node: onnx.NodeProto) -> bool:
    return operator_of(node) == "If"


def _weights_of(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {**sparse, **{tensor.name: tensor for tensor in graph.initializer}}


def _captured(node: onnx.NodeProto) -> set[str]:
    names: set[str] = set()
    for graph in subgraphs_of(node):
        own = {"", *_weights_of(graph), *(value.name for value in graph.input)}
        read = {value.name for value in graph.output}
        for inner in graph.node:
            own.update(inner.output)
            read.update(inner.input, _captured(inner))
        names |= read - own
    return names


def _inlined(model: onnx.ModelProto) -> onnx.GraphProto:
    if not model.functions:
        return model.graph
    try:
        return onnx.inliner.inline_local_functions(model, convert_version=True).graph
    except (RuntimeError, ValueError, EncodeError, onnx.checker.ValidationError) as cause:
        raise Error(
            f"Cannot inline the model's functions: {error_text(cause).rstrip('.')}. "
            "Export it without them."
        ) from None


class FlatGraph:
    """The bodies of loops stay as they are. `outer` names what such a body captures."""

    @refusing_briefly()
    def __init__(
        self, source: onnx.ModelProto | onnx.GraphProto, outer: Iterable[str] = ()
    ) -> None:
        graph = _inlined(source) if isinstance(source, onnx.ModelProto) else source
        self.weights = _weights_of(graph)
        self.nodes: list[FlatNode] = []
        self.names = {*outer, *self.weights, *(value.name for value in graph.input)}
        for node in graph.node:
            if twice := self.names.intersection(filter(None, node.output)):
                raise Error(
                    f"Node {name_of(node)!r} writes {min(twice)!r} again. Export the model again."
                )
            self.names.update(node.output)
        self._add(graph.node, {}, ())

    @refusing_briefly()
    def needed(self, outputs: Sequence[str]) -> list[FlatNode]:
        """The nodes that the outputs depend on, each after its producers."""
        nodes, reads = [node.proto for node in self.nodes], [node.reads for node in self.nodes]
        for node, read in zip(self.nodes, reads, strict=True):
            read[:0] = [condition for condition, _ in node.conditions]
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
            for source in [producers[n] for n in reversed(reads[at]) if n in producers]:
                if done.get(source) is False:
                    raise Error(
                        f"Node {name_of(nodes[at])!r} is on a cycle. Export the model again."
                    )
                stack.append(source)
        in_order = all(producers.get(name, -1) < at for at in order for name in reads[at])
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
            declared = self._open(node, renamed, conditions) if is_branch(node) else ()
            captures = {name: renamed.get(name, name) for name in sorted(_captured(node))}
            self.nodes.append(FlatNode(node, conditions, captures, declared))

    def _open(
        self, node: onnx.NodeProto, outer: dict[str, str], conditions: tuple[tuple[str, bool], ...]
    ) -> tuple[onnx.ValueInfoProto, ...]:
        branches = {attribute.name: attribute.g for attribute in node.attribute}
        declared: list[onnx.ValueInfoProto] = []
        for name, taken in (("then_branch", True), ("else_branch", False)):
            branch = branches.get(name)
            if branch is None or len(branch.output) != len(node.output) or not node.input:
                raise Error(
                    f"Node {name_of(node)!r} (If) has no valid {name}. Export the model again."
                )
            weights = _weights_of(branch)
            own = [*weights, *(name for inner in branch.node for name in inner.output if name)]
            # Two branches may use the same name.
            renamed = outer | {name: claim_name(name, self.names) for name in own}
            self.weights.update((renamed[name], tensor) for name, tensor in weights.items())
            self._add(branch.node, renamed, (*conditions, (node.input[0], taken)))
            node.input.extend(renamed.get(value.name, value.name) for value in branch.output)
            declared += map(copy.copy, branch.output)
        del node.attribute[:]
        return tuple(declared)
