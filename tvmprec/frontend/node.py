"""One ONNX node, as a converter sees it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import onnx
from tvm import relax

from ..ir.extents import Shape, Size, is_fixed, most
from ..ir.graph import Expr, array_of, constant, dtype_of, is_constant, shape_of
from ..ir.operators import Element, compute
from ..support.errors import quoted
from .arithmetic import read_sizes
from .broadcasting import broadcast_shape
from .emitter import SizedEmitter
from .refusals import Invalid, Misfit, RunTimeLength, Unsupported
from .values import ImportedTensor, Value, integers_of, widened

# A result is an ImportedTensor only to give it a run-time length.
# None stands for an output that is not read.
Converter = Callable[["Node"], Value | ImportedTensor | Sequence[Value | ImportedTensor | None]]
_Registered = TypeVar("_Registered", bound=Converter)

ONNX_DOMAINS = ("", "ai.onnx")
MICROSOFT = "com.microsoft"
CONVERTERS: dict[str, Converter] = {}
_MOST_SIZES = 64


def converts(*op_types: str) -> Callable[[_Registered], _Registered]:
    def register(converter: _Registered) -> _Registered:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


def microsoft(*op_types: str) -> list[str]:
    return [f"{MICROSOFT}.{op_type}" for op_type in op_types]


def take(x: Expr, indices: Expr, axis: int) -> Expr:
    """Constant indices are checked here and others at run time, but TVM warns of its fast mode."""
    return relax.op.take(x, indices, axis, "clip")


def operator_of(node: onnx.NodeProto) -> str:
    """With its domain, unless that is ONNX's own."""
    return node.op_type if node.domain in ONNX_DOMAINS else f"{node.domain}.{node.op_type}"


def name_of(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


class Node:
    """16-bit floats appear as float32. `serves` is given inside a subgraph, to name its values."""

    def __init__(
        self,
        proto: onnx.NodeProto,
        opset: int,
        operands: Sequence[ImportedTensor | None],
        emitter: SizedEmitter,
        serves: str | None = None,
        converters: Mapping[str, Converter] = CONVERTERS,
    ) -> None:
        self.op, self.opset, self._operands = proto.op_type, opset, operands
        self.inputs: list[Value | None] = [widened(x.value) if x else None for x in operands]
        self.output_count, self.output_names = len(proto.output), list(proto.output)
        self.input_names = list(proto.input)
        self.serves, self._is_inner = serves or next(filter(None, proto.output)), bool(serves)
        self.emitter, self._converter = emitter, converters[operator_of(proto)]
        # The operator types that read each output, with "" for the graph itself.
        self.readers: list[set[str]] = [{""} if name else set() for name in proto.output]
        self.result_dtype: str | None = None  # of the first output, as the model sees it
        self.parts: dict[str, str] = {}
        self._attributes = {a.name: onnx.helper.get_attribute_value(a) for a in proto.attribute}
        # An attribute that no converter looked at could change the result, so it is refused.
        self.unread = set(self._attributes)

    def convert(self) -> dict[str, ImportedTensor]:
        """The outputs that the converter gives, by name."""
        return {
            name: self._bound(
                result if isinstance(result, ImportedTensor) else ImportedTensor(result), name
            )
            for name, result in zip(self.output_names, self._results(), strict=False)
            if name and result is not None
        }

    def _results(self) -> list[Any]:
        results = self._converter(self)
        if self.unread:
            raise Unsupported(f"the attribute {quoted(sorted(self.unread))}")
        return list(results) if isinstance(results, list | tuple) else [results]

    def inner_results(
        self, proto: onnx.NodeProto, opset: int, operands: Sequence[ImportedTensor | None]
    ) -> list[Expr]:
        """Of another node that does part of this one's work. They are not bound yet."""
        return Node(proto, opset, operands, self.emitter, self.serves)._results()

    def _bound(self, imported: ImportedTensor, name: str) -> ImportedTensor:
        if imported.is_known:
            return imported
        value = (
            self.emit(imported.value) if self._is_inner else self.emitter.bind(imported.value, name)
        )
        return ImportedTensor(
            array_of(value) if is_constant(value) else value, None, imported.length
        )

    def wants(self, output: int) -> bool:
        return output < self.output_count and bool(self.readers[output])

    def attribute(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        value = self._attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def ignore(self, *names: str) -> None:
        self.unread -= set(names)

    def require(self, name: str, *allowed: object) -> None:
        """The first allowed value is the default."""
        if (value := self.attribute(name, allowed[0])) not in allowed:
            raise Unsupported(f"{name}={value!r}")

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def is_known(self, position: int) -> bool:
        return self.has(position) and isinstance(self.inputs[position], np.ndarray)

    def tensor(self, position: int = 0) -> Expr:
        value = self.inputs[position]
        if 0 in self.shape(position):
            raise Unsupported(f"input {position} is empty")
        return constant(value) if isinstance(value, np.ndarray) else value

    def weights(self, position: int, axes: tuple[int, ...] | None = None) -> Expr:
        """A product's second operand, perhaps transposed. Quantized weights stay quantized."""
        if weight := integers_of(self.inputs[position]):
            return self.emitter.weights(
                (weight.transposed(axes) if axes else weight).call(), self.serves
            )
        return constant(self.array(position).transpose(axes)) if axes else self.tensor(position)

    def tensors(self) -> list[Expr]:
        return [self.tensor(position) for position in range(len(self.inputs))]

    def array(self, position: int) -> np.ndarray:
        value = self.inputs[position]
        if not isinstance(value, np.ndarray):
            raise Unsupported(f"input {position} is known only at run time, and must be a constant")
        return value

    def setting(self, name: str, position: int, default: Any = None) -> Any:
        """What old opsets give as an attribute, and new ones as a constant input."""
        if self.has(position) and len(self.shape(position)) > 1 and name not in ("k", "value"):
            raise Invalid(f"its {name} has more than one axis")
        return (
            self.array(position).tolist() if self.has(position) else self.attribute(name, default)
        )

    def sizes(self, position: int) -> list[Size]:
        """The elements of an input that gives lengths or offsets."""
        if self.is_known(position):
            return self.array(position).ravel().tolist()
        if not self.emitter.is_dynamic:
            raise RunTimeLength(
                f"a length that depends on {self.input_names[position]!r}, "
                "and so is known only at run time"
            )
        if most(math.prod(self.shape(position))) > _MOST_SIZES:
            raise Unsupported(f"over {_MOST_SIZES} sizes in input {position}")
        imported = self._operands[position]
        if imported is None or not is_fixed(*imported.declared.shape):
            self.fit(position, list(map(most, self.shape(position))))
            imported = ImportedTensor(
                self.tensor(position), limits=imported.limits if imported else None
            )
        return list(read_sizes(self.emitter, imported, self.serves).flat)

    def known_sizes(self, position: int) -> np.ndarray | None:
        """The elements of an input that follows from shapes alone."""
        imported = self._operands[position]
        return imported.sizes if imported else None

    def size_setting(self, name: str, position: int, default: Any = None) -> Any:
        """A `setting` that may be known only at run time."""
        if self.has(position) and not self.is_known(position):
            self.check_rank(position, 1)
            return self.sizes(position)
        return self.setting(name, position, default)

    def fit(self, position: int, shape: Sequence[Size]) -> bool:
        """Whether an input can have this shape. If so, it has it from here on."""
        own = self.shape(position)
        pairs = zip(own, shape, strict=False)
        if len(own) != len(shape) or any(is_fixed(a, b) and a != b for a, b in pairs):
            return False
        if own != tuple(shape):
            self.inputs[position] = self.emitter.fitted(self.tensor(position), shape, self.serves)
        return True

    def shape(self, position: int = 0) -> Shape:
        value = self.inputs[position]
        return value.shape if isinstance(value, np.ndarray) else shape_of(value)

    def dtype(self, position: int = 0) -> str:
        value = self.inputs[position]
        return value.dtype.name if isinstance(value, np.ndarray) else dtype_of(value)

    def declared_dtype(self, position: int) -> str:
        """As the model sees it, so perhaps a 16-bit float."""
        imported = self._operands[position]
        return imported.declared.dtype if imported else ""

    def axis(self, axis: int, rank: int | None = None) -> int:
        rank = len(self.shape()) if rank is None else rank
        if not -rank <= axis < rank:
            raise Misfit(f"axis {axis} of a tensor with {rank} axes")
        return axis % rank

    def broadcast(self, position: int, shape: Sequence[int]) -> Expr:
        """An input that must broadcast to this shape."""
        broadcast_shape(self.shape(position), shape)
        return self.tensor(position)

    def scalar(self, position: int) -> Any:
        if self.array(position).size != 1:
            raise Invalid(f"input {position} is not one number")
        return self.array(position).item()

    def check_rank(self, position: int, rank: int) -> None:
        if len(self.shape(position)) != rank:
            raise Invalid(f"input {position} has {len(self.shape(position))} axes, not {rank}")

    def number(self, value: object) -> Expr:
        """A constant of the first input's type."""
        return constant(value, self.dtype())

    def emit(self, value: Expr) -> Expr:
        """Bind an inner value, which gives it a shape."""
        return self.emitter.helper(value, self.serves)

    def emit_part(self, part: str, value: Expr) -> Expr:
        """Bind a value as a layer of its own, which plans and reports call `node (part)`."""
        if self._is_inner:
            return self.emit(value)
        return self.emitter.bind(value, self._name_of(part))

    @contextmanager
    def serving(self, part: str) -> Iterator[None]:
        """What is emitted meanwhile joins the layer that `emit_part` makes."""
        whole = self.serves
        self.serves = whole if self._is_inner else self._name_of(part)
        try:
            yield
        finally:
            self.serves = whole

    def _name_of(self, part: str) -> str:
        if part not in self.parts:
            self.parts[part] = self.emitter.reserve(f"{self.serves} ({part})")
        return self.parts[part]

    def compute(self, shape: Sequence[int], element: Element, *operands: Expr) -> Expr:
        """Bind the tensor whose elements are `element(*operands, *coordinates)`."""
        return self.emit(compute(shape, element, *map(self.emit, operands)))
