"""Arithmetic on shapes, done on extents rather than by kernels.

A small tensor's `sizes` are an array of objects: numbers, extents and `Tabulated` floats. A truth
value is 0 or 1. Integers that the data decides become sizes only once an operator needs them so.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from tvm.relax import op

from ..ir.extents import Size, bounds, choose, is_fixed, least, maximum, minimum, settled
from .emitter import INT64_RANGE, SizedEmitter
from .evaluation import evaluated
from .limits import MOVES, limits_of
from .tabulated import Tabulated
from .values import Expected, ImportedTensor, Recipe

_MOST_SIZES, _MOST_READ, _DEEPEST_RECIPE = 64, 16, 48


def _quotient(a: Size, b: Size) -> Size | None:
    """Towards zero."""
    if is_fixed(b) and b < 0:
        return _quotient(-a, -b)
    return choose(a, a // b, -(-a // b)) if least(b) > 0 else None


def _at_least(a: Size, b: Size) -> Size:
    return choose(a - b, 1, 0)


_ON_INTEGERS: dict[str, Callable[..., Size | None]] = {
    "Abs": lambda a: maximum(a, -a),
    "Add": operator.add,
    "And": minimum,
    "Div": _quotient,
    "Equal": lambda a, b: minimum(_at_least(a, b), _at_least(b, a)),
    "Greater": lambda a, b: _at_least(a, b + 1),
    "GreaterOrEqual": _at_least,
    "Less": lambda a, b: _at_least(b, a + 1),
    "LessOrEqual": lambda a, b: _at_least(b, a),
    "Max": lambda *all_: functools.reduce(maximum, all_),
    "Min": lambda *all_: functools.reduce(minimum, all_),
    "Mod": lambda a, b: a % b if least(b) > 0 else None,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda a: 1 - a,
    "Or": maximum,
    "Sub": operator.sub,
    "Where": lambda flag, a, b: choose(flag - 1, a, b),
}
_ON_FLOATS = {
    "Add",
    "Ceil",
    "Div",
    "Floor",
    "Max",
    "Min",
    "Mul",
    "Neg",
    "Pow",
    "Round",
    "Sqrt",
    "Sub",
}
_REDUCTIONS = {
    "ReduceMax": maximum,
    "ReduceMin": minimum,
    "ReduceProd": operator.mul,
    "ReduceSum": operator.add,
}
_OPERATORS = {*MOVES, *_ON_INTEGERS, *_ON_FLOATS, *_REDUCTIONS, "Cast"}


def _objects(values: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    array = np.empty(len(values), object)
    array[:] = values
    return array.reshape(shape)


def _is_small(x: ImportedTensor, most: int = _MOST_SIZES) -> bool:
    return is_fixed(*x.declared.shape) and x.declared.size <= most and x.half is None


def _is_whole(dtype: str | None) -> bool:
    return dtype in ("bool", "int32", "int64")


def _known_sizes(x: ImportedTensor) -> np.ndarray | None:
    if not x.is_known or not _is_small(x):
        return x.sizes
    return (x.value.astype("int64") if x.value.dtype == bool else x.value).astype(object)


def as_tensor(
    emitter: SizedEmitter, sizes: np.ndarray, dtype: str, name: str, is_inner: bool
) -> ImportedTensor:
    """The kernel that writes them is dropped unless another one reads it."""
    if is_fixed(*sizes.flat):
        return ImportedTensor(sizes.astype(dtype))
    value = emitter.integers(list(sizes.flat), sizes.shape)
    value = value if dtype == "int64" else op.astype(value, dtype)
    return ImportedTensor((emitter.helper if is_inner else emitter.bind)(value, name), sizes=sizes)


def of_shape(node: onnx.NodeProto, shape: Sequence[Size]) -> np.ndarray:
    """What Shape or Size gives."""
    if node.op_type == "Size":
        return _objects([math.prod(shape)], ())
    ends = {a.name: a.i for a in node.attribute}
    part = shape[ends.get("start") : ends.get("end")]
    return _objects(part, [len(part)])


def computed_sizes(
    node: onnx.NodeProto,
    opset: int,
    operands: Sequence[ImportedTensor | None],
    expected: dict[str, Expected],
) -> list[np.ndarray] | None:
    """Each output's, if the operands have theirs."""
    if node.op_type not in _OPERATORS or all(x is None or x.sizes is None for x in operands):
        return None
    first = next(iter(expected.values()))
    if first.shape is None or math.prod(first.shape) > _MOST_SIZES or first.dtype is None:
        return None
    return _results(node, opset, operands, first.dtype, _known_sizes)


def is_plain(sizes: np.ndarray) -> bool:
    return not any(isinstance(x, Tabulated) for x in sizes.flat)


def with_recipe(
    node: onnx.NodeProto,
    opset: int,
    operands: list[ImportedTensor | None],
    name: str,
    result: ImportedTensor,
) -> ImportedTensor:
    if result.is_known or result.sizes is not None:
        return result
    result = replace(result, limits=limits_of(node, operands, result))
    if node.op_type not in _OPERATORS or node.op_type in _REDUCTIONS:
        return result
    tensors = [result, *filter(None, operands)]
    depth = 1 + max((x.recipe.depth for x in tensors if x.recipe), default=0)
    if depth > _DEEPEST_RECIPE or not all(
        _is_small(x, _MOST_READ) and _is_whole(x.declared.dtype) for x in tensors
    ):
        return result
    return replace(result, recipe=Recipe(node, opset, operands, [*node.output].index(name), depth))


def read_sizes(emitter: SizedEmitter, x: ImportedTensor, serves: str) -> np.ndarray:
    """Of integers. Following their recipe shows that `offset + 8` lies 8 after `offset`."""
    if (known := _known_sizes(x)) is not None:
        return known
    if x not in emitter.read and (how := x.recipe):
        found = _results(
            how.node,
            how.opset,
            how.operands,
            x.declared.dtype,
            lambda y: read_sizes(emitter, y, serves),
        )
        emitter.read.update({x: found[how.output]} if found else {})
    if x not in emitter.read:
        low, high = x.limits or ((0, 1) if x.declared.dtype == "bool" else INT64_RANGE)
        ends = int(max(low, INT64_RANGE[0])), int(min(high, INT64_RANGE[1]))
        sizes = [emitter.define(x.value, serves, ends, at) for at in range(x.declared.size)]
        emitter.read[x] = _objects(sizes, x.declared.shape)
    return emitter.read[x]


def _results(
    node: onnx.NodeProto,
    opset: int,
    operands: Sequence[ImportedTensor | None],
    dtype: str,
    sizes_of: Callable[[ImportedTensor], np.ndarray | None],
) -> list[np.ndarray] | None:
    has_settings = node.op_type in (*MOVES, *_REDUCTIONS) and node.op_type != "Concat"
    count = 1 if has_settings else len(operands)
    data, settings = list(filter(None, operands[:count])), operands[count:]
    if not all(x is None or x.is_known for x in settings) or not all(map(_is_small, data)):
        return None
    arrays = [sizes for x in data if (sizes := sizes_of(x)) is not None]
    if len(arrays) < len(data):
        return None
    if node.op_type in MOVES or node.op_type in _REDUCTIONS:
        return _moved(node, opset, arrays, settings, dtype)
    dtypes, columns = [x.declared.dtype for x in data], np.broadcast_arrays(*arrays)
    rows = zip(*(column.flat for column in columns), strict=True)
    values = [_element(node, opset, row, dtypes, dtype) for row in rows]
    return None if any(x is None for x in values) else [_objects(values, columns[0].shape)]


def _moved(
    node: onnx.NodeProto,
    opset: int,
    arrays: list[np.ndarray],
    settings: Sequence[ImportedTensor | None],
    dtype: str,
) -> list[np.ndarray] | None:
    """The operator is run on the elements' positions."""
    pool = np.concatenate([array.ravel() for array in arrays])
    starts = np.cumsum([0, *(array.size for array in arrays)])
    positions = [
        start + np.arange(x.size).reshape(x.shape) for start, x in zip(starts, arrays, strict=False)
    ]
    found = evaluated(node, opset, [*positions, *(x.value if x else None for x in settings)])
    if node.op_type in MOVES:
        return [_objects(list(pool[x.ravel()]), x.shape) for x in found]
    if found[0].size != 1 or not _is_whole(dtype):
        return None
    return [_objects([functools.reduce(_REDUCTIONS[node.op_type], pool)], found[0].shape)]


def _element(
    node: onnx.NodeProto, opset: int, values: Sequence[Any], dtypes: list[str], dtype: str
) -> Any:
    """None if it has no such form."""
    if all(map(_is_whole, dtypes)) and node.op_type != "Cast":
        is_fmod = any(a.name == "fmod" and a.i for a in node.attribute)
        if node.op_type not in _ON_INTEGERS or (is_fmod and least(values[0]) < 0):
            return None
        result = _ON_INTEGERS[node.op_type](*values)
        return None if result is None else settled(result)
    if not is_fixed(*values):
        return _cast(values[0], dtype) if node.op_type == "Cast" else None
    tables = [x for x in values if isinstance(x, Tabulated)]
    if node.op_type not in (*_ON_FLOATS, "Cast") or len({x.size for x in tables}) > 1:
        return None
    pairs = zip(values, dtypes, strict=True)
    arrays = [x.values if isinstance(x, Tabulated) else np.array(x, own) for x, own in pairs]
    if tables and node.op_type == "Cast" and dtype in ("int32", "int64"):
        return tables[0].truncated()
    if dtype not in ("float32", "float64", "int32", "int64"):
        return None
    result = evaluated(node, opset, arrays)[0].astype(dtype)
    return Tabulated(tables[0].size, result) if tables else result.item()


def _cast(size: Size, dtype: str) -> Any:
    if dtype in ("float32", "float64"):
        return Tabulated.of(size, dtype)
    if dtype == "bool":
        return maximum(_at_least(size, 1), _at_least(-1, size))
    fits = dtype == "int64" or (dtype == "int32" and max(map(abs, bounds(size))) < 2**31)
    return size if fits else None
