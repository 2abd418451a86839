"""Converts the nodes of one graph in order. Whatever is constant is computed here."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import onnx
from onnx import helper

from ..ir.extents import NotFixed, is_fixed, most
from ..support.errors import Error, as_internal_error, shape_text
from . import arithmetic, branches, loops, sequences
from .branches import Choice, Found, Unfit
from .brevity import brief
from .conversion import Conversion, check_result, is_literal
from .emitter import SizedEmitter
from .expansion import can_expand, definition
from .flatten import FlatGraph, FlatNode, is_branch
from .folding import MOST_COMPUTED, can_fold
from .inference import infer
from .node import ONNX_DOMAINS, name_of, operator_of
from .refusals import Invalid, Misfit, RunTimeLength, Unsupported
from .subgraphs import Body
from .values import MOST_ELEMENTS, Entry, Expected, ImportedTensor
from .weights import read_weight

MOST_UNROLLED_NODES = 20_000
_MOST_FAILED_ATTEMPTS = 256
READ_ONLY_SHAPES = ("EyeLike", "Shape", "Size")


@contextlib.contextmanager
def _naming(node: onnx.NodeProto, is_inner: bool) -> Iterator[None]:
    """The node of the main graph is named, and those inside it are added to the cause."""
    label = f"{name_of(node)!r} ({node.op_type})"
    try:
        with as_internal_error(f"converting node {label}"):
            yield
    except (Invalid, NotFixed, Unsupported) as cause:
        if is_inner:
            raise type(cause)(f"in its node {label}, {cause}") from None
        if isinstance(cause, Invalid):
            problem = f"is not valid: {cause}. Check the input shapes and the export"
        else:
            problem = f"is not supported: {cause}. {cause.way_out}"
        raise Error(f"Node {label} {problem}.") from None


class Scope:
    """One pass through a graph. Everything in a subgraph `serves` a node of the main graph."""

    def __init__(
        self,
        conversion: Conversion,
        graph: FlatGraph,
        opset: int,
        values: Mapping[str, Found],
        serves: str | None = None,
    ) -> None:
        self.conversion, self.graph, self.opset, self.serves = conversion, graph, opset, serves
        self.values = dict(values)
        self.readers: dict[str, set[str]] = {}  # operator types, and "" for the graph's outputs
        self._read: set[str] = set()  # weights
        self._passing: set[str] = set()  # computed constants that only other ones have needed

    def run(self, nodes: Sequence[FlatNode], outputs: Sequence[str]) -> None:
        self.readers = {name: {""} for name in outputs}
        last_readers = {name: flat for flat in nodes for name in flat.reads}
        for flat in nodes:
            for name in flat.reads:
                self.readers.setdefault(name, set()).add(flat.proto.op_type)
        for flat in nodes:
            node, reader = flat.proto, f"Node {name_of(flat.proto)!r}"
            if any(self._rules_out(*condition) for condition in flat.conditions):
                self.values.update(dict.fromkeys(node.output))
                continue
            operands = [self.value(name, reader) if name else None for name in node.input]
            captured = {inner: self.value(name, reader) for inner, name in flat.captures.items()}
            if self.serves is None:
                self.conversion.emitter.label = brief(f"{name_of(node)!r} ({node.op_type})")
            with _naming(node, self.serves is not None):
                results = self._attempt(flat, operands, captured)
                for name in filter(None, node.output):
                    if name in self.readers and name not in results:
                        raise Unsupported(f"its output {name!r}")
            self.values.update(results)
            if self._passing.isdisjoint(node.output):
                self._passing.difference_update(flat.reads)
            for name in self._passing.intersection(flat.reads):
                if last_readers[name] is flat and "" not in self.readers[name]:
                    self.conversion.budget.free(
                        sequences.tensor(self.values.pop(name)).declared.size
                    )

    def value(self, name: str, reader: str) -> Found:
        if name in self.values:
            return self.values[name]
        if name not in self.graph.weights:
            raise Error(f"{reader} reads {name!r}, which nothing defines. Export the model again.")
        weight = self.graph.weights[name]
        array = read_weight(weight, MOST_COMPUTED)
        if isinstance(weight, onnx.SparseTensorProto):
            with _naming(helper.make_node("Constant", [], [name]), is_inner=False):
                self.conversion.budget.take(array.size)
        elif name not in self._read:
            self._read.add(name)
            self.conversion.budget.allow_for(array.size)
        return ImportedTensor(array)

    def _rules_out(self, condition: str, taken: bool) -> bool:
        imported = self.value(condition, "An If")
        return (
            isinstance(imported, ImportedTensor)
            and imported.is_known
            and bool(imported.value.all()) != taken
        )

    def _choices(self, flat: FlatNode) -> list[Choice]:
        flags = ((self.value(name, "An If"), taken) for name, taken in flat.conditions)
        return [
            (x, taken) for x, taken in flags if isinstance(x, ImportedTensor) and not x.is_known
        ]

    def _attempt(
        self, flat: FlatNode, operands: list[Found], captured: dict[str, Found]
    ) -> Mapping[str, Entry | Unfit]:
        """A node that only some runs reach may turn out not to fit."""
        node, own, outer = flat.proto, self._choices(flat), self.conversion.choices
        needed = operands[:1] if is_branch(node) else [*operands, *captured.values()]
        unfit = next((x for x in needed if isinstance(x, Unfit)), None)
        self.conversion.choices = [*outer, *own]
        try:
            if unfit is None:
                with self.conversion.emitter.tentatively() if own else contextlib.nullcontext():
                    return self._results(flat, operands, captured)
        except (Invalid, Misfit) as cause:
            if not own:
                raise
            unfit = Unfit(f"in its node {name_of(node)!r} ({node.op_type}), {cause}")
        finally:
            self.conversion.choices = outer
        return dict.fromkeys(filter(None, node.output), unfit)

    def _results(
        self, flat: FlatNode, found: list[Found], captured: dict[str, Found]
    ) -> Mapping[str, Entry | Unfit]:
        node, operands = flat.proto, [None if isinstance(x, Unfit) else x for x in found]
        serves = self.serves or next(filter(None, node.output))
        inner = _Inner(self.conversion, self.opset, captured, serves)
        listed: Sequence[Entry | Unfit]
        if operator_of(node) in loops.OPERATORS:
            is_read = [bool(self.readers.get(name, {""}) - {""}) for name in node.output]
            listed = loops.convert(node, self.opset, operands, inner, is_read)
        elif is_branch(node):
            listed = self._branch(flat, found, inner)
        elif sequences.handles(node, operands):
            listed = [sequences.convert(node, operands, inner)]
        else:
            return self._of_tensors(
                node, [None if x is None else sequences.tensor(x) for x in operands]
            )
        return {name: x for name, x in zip(node.output, listed, strict=False) if name}

    def _branch(
        self, flat: FlatNode, operands: list[Found], inner: "_Inner"
    ) -> Sequence[Entry | Unfit]:
        node, count = flat.proto, len(flat.proto.output)
        flag = sequences.tensor(operands[0])
        if most(flag.declared.size) != 1 or flag.declared.dtype != "bool":
            raise Invalid(f"its condition is {flag.declared}, not one bool")
        sides = {True: operands[1 : 1 + count], False: operands[1 + count :]}
        if flag.is_known:
            return [[] if x is None else x for x in sides[bool(flag.value.all())]]
        if failure := branches.unfit_side(sides, flat.declared):
            taken, cause = failure
            sides[taken] = sides[not taken]
            flag = branches.failing_on(inner, [*self.conversion.choices, (flag, taken)])
            self.conversion.notices[inner.serves] = (
                f"The {'then' if taken else 'else'} branch of node {name_of(node)!r} does not fit "
                f"these input shapes, so a run that takes it fails: {cause}."
            )
        tensors = [flag, *map(sequences.tensor, [*sides[True], *sides[False]])]
        for a, b in zip(
            *([x.declared for x in side] for side in (tensors[1:], tensors[-count:])), strict=False
        ):
            is_alike = (a.dtype, len(a.shape)) == (b.dtype, len(b.shape))
            if a != b and not (is_alike and self.conversion.emitter.is_dynamic):
                raise Unsupported("branches whose results differ in shape or type")
        types = [Expected(x.declared.dtype) for x in tensors[-count:]]
        results = self._converted(node, tensors, dict(zip(node.output, types, strict=True)))
        return [results.get(name, flag) for name in node.output]

    def _of_tensors(
        self, node: onnx.NodeProto, operands: list[ImportedTensor | None]
    ) -> Mapping[str, Entry]:
        if operator_of(node) in READ_ONLY_SHAPES and operands and (first := operands[0]):
            if first.length:
                raise RunTimeLength("reading a length that is known only at run time")
            if node.op_type != "EyeLike" and not is_fixed(*first.declared.shape):
                sizes = arithmetic.of_shape(node, first.declared.shape)
                return {node.output[0]: self._of_sizes(sizes, "int64", node.output[0])}
            blank = np.zeros((), first.declared.dtype)
            operands = [ImportedTensor(np.broadcast_to(blank, first.declared.shape))]
        expected = infer(node, self.opset, operands)
        shapes = [x.shape for name, x in expected.items() if name in self.readers]
        for shape in filter(None, shapes):
            if math.prod(filter(None, shape)) > MOST_ELEMENTS:
                raise Unsupported(f"a result of over {MOST_ELEMENTS} elements, {shape_text(shape)}")
        is_empty = all(shape is not None and 0 in shape for shape in shapes)
        if node.op_type.endswith(("Conv", "Pool")):  # Else the window is too large.
            is_empty = is_empty and any(x and not x.declared.size for x in operands)
        if is_empty and not any(x and x.length for x in operands):
            return {
                n: ImportedTensor(np.empty(x.shape, x.dtype))
                for n, x in expected.items()
                if x.shape
            }
        if can_fold(node) and all(x is None or x.is_known for x in operands):
            results = self.conversion.folded(node, self.opset, operands, expected)
            self._passing.update(() if is_literal(node) else results)
        elif can_expand(operator_of(node)):
            graph, opset = definition(node, self.opset, operands)
            serves = self.serves or next(filter(None, node.output))
            body = _Inner(self.conversion, opset, {}, serves).body(graph, 1)
            listed = map(sequences.tensor, body(list(filter(None, operands))))
            results = dict(zip(filter(None, node.output), listed, strict=False))
        else:
            results = self._computed(node, operands, expected)
        for name, imported in results.items():
            check_result(node, imported, expected[name])
        return results

    def _computed(
        self,
        node: onnx.NodeProto,
        operands: list[ImportedTensor | None],
        expected: dict[str, Expected],
    ) -> dict[str, ImportedTensor]:
        """As arithmetic on sizes if it is that, or else by kernels."""
        if not self.conversion.emitter.is_dynamic or node.domain not in ONNX_DOMAINS:
            return self._converted(node, operands, expected)
        listed = arithmetic.computed_sizes(node, self.opset, operands, expected)
        sizes = dict(zip(expected, listed or (), strict=False))
        if sizes and all(map(arithmetic.is_plain, sizes.values())):
            return {n: self._of_sizes(x, expected[n].dtype or "", n) for n, x in sizes.items()}
        return {
            name: arithmetic.with_recipe(
                node, self.opset, operands, name, replace(x, sizes=sizes.get(name))
            )
            for name, x in self._converted(node, operands, expected).items()
        }

    def _of_sizes(self, sizes: np.ndarray, dtype: str, name: str) -> ImportedTensor:
        emitter = self.conversion.emitter
        return arithmetic.as_tensor(emitter, sizes, dtype, self.serves or name, bool(self.serves))

    def _converted(
        self,
        node: onnx.NodeProto,
        operands: Sequence[ImportedTensor | None],
        expected: dict[str, Expected],
    ) -> dict[str, ImportedTensor]:
        conversion = self.conversion

        def convert(given: Sequence[ImportedTensor | None]) -> dict[str, ImportedTensor]:
            return conversion.converted(
                node, self.opset, given, expected, self.readers, self.serves
            )

        if not conversion.choices:
            return convert(operands)
        serves = self.serves or next(filter(None, node.output))
        return branches.checked_if_reached(
            conversion.emitter, conversion.choices, convert, operands, serves
        )


@dataclass
class _Inner:
    """Converts the graphs and operators that one node stands for."""

    conversion: Conversion
    opset: int
    captured: dict[str, Found]
    serves: str

    @property
    def emitter(self) -> SizedEmitter:
        return self.conversion.emitter

    @property
    def reads_only_constants(self) -> bool:
        return all(isinstance(x, ImportedTensor) and x.is_known for x in self.captured.values())

    def constant_outputs(self, proto: onnx.GraphProto, known: Sequence[bool]) -> list[bool]:
        """Which read nothing but the `known` inputs, constants and shapes."""
        varying = {x.name for x, is_known in zip(proto.input, known, strict=False) if not is_known}
        varying |= {n for n, x in self.captured.items() if not getattr(x, "is_known", False)}
        outputs = [value.name for value in proto.output]
        for flat in FlatGraph(proto, self.captured).needed(outputs):
            if flat.proto.op_type not in READ_ONLY_SHAPES and not varying.isdisjoint(flat.reads):
                varying.update(flat.proto.output)
        return [name not in varying for name in outputs]

    def in_loop(self) -> "_Inner":
        return replace(self, serves=self.emitter.loop_name(self.serves))

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[None]:
        """Nested loops would multiply their attempts, so those are counted."""
        conversion, nodes = self.conversion, self.conversion.unrolled_nodes
        if conversion.failed_attempts > _MOST_FAILED_ATTEMPTS:
            raise Unsupported("so many nested loops whose shapes change")
        try:
            with self.emitter.tentatively():
                yield
        except Exception:
            conversion.unrolled_nodes = nodes
            conversion.failed_attempts += 1
            raise

    def body(self, proto: onnx.GraphProto, repeats: int) -> Body:
        """`repeats` is how often it is sure to run."""
        graph = FlatGraph(proto, self.captured)
        inputs = [value.name for value in proto.input]
        outputs = [value.name for value in proto.output]
        nodes, known = graph.needed(outputs), dict(self.captured)
        self._check_room(repeats * (len(nodes) + 1))
        weights = Scope(self.conversion, graph, self.opset, {})
        known |= {name: weights.value(name, "") for name in graph.weights}

        def run(operands: Sequence[Entry]) -> list[Entry]:
            nonlocal repeats
            start, repeats = self.conversion.unrolled_nodes, max(0, repeats - 1)
            self.conversion.unrolled_nodes += len(nodes) + 1
            values = known | dict(zip(inputs, operands, strict=True))
            scope = Scope(self.conversion, graph, self.opset, values, self.serves)
            scope.run(nodes, outputs)
            self._check_room(repeats * (self.conversion.unrolled_nodes - start))
            found = (scope.value(name, "A subgraph's output") or [] for name in outputs)
            return cast("list[Entry]", list(found))  # Only a branch's own values can be unfit.

        return run

    def apply(
        self,
        op_type: str,
        *operands: ImportedTensor | np.ndarray,
        outputs: int = 1,
        **attributes: object,
    ) -> list[ImportedTensor]:
        """An operator as opset 18 defines it."""
        names = [f"output {at}" for at in range(outputs)]
        inputs = {
            f"input {at}": x if isinstance(x, ImportedTensor) else ImportedTensor(x)
            for at, x in enumerate(operands)
        }
        node = helper.make_node(op_type, list(inputs), names, **attributes)  # type: ignore[arg-type]
        scope = Scope(self.conversion, FlatGraph(onnx.GraphProto()), 18, inputs, self.serves)
        scope.run([FlatNode(node)], names)
        return [sequences.tensor(scope.values[name]) for name in names]

    def _check_room(self, nodes: int) -> None:
        if self.conversion.unrolled_nodes + nodes > MOST_UNROLLED_NODES:
            raise Unsupported(f"loops that unroll to over {MOST_UNROLLED_NODES} nodes in all")
