"""Sequences exist only while importing, as lists of tensors, so their positions are constants."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper
from tvm.relax import op

from .node import operator_of
from .refusals import Invalid, Unsupported
from .subgraphs import Inner
from .values import Collected, Entry, ImportedTensor

OPERATORS = (
    *("ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase"),
    *("SequenceInsert", "SequenceLength", "SplitToSequence"),
)
_MOST_PARTS = 2048


def tensor(entry: object) -> ImportedTensor:
    if not isinstance(entry, ImportedTensor):
        raise Invalid("a tensor is missing, or is a sequence")
    return entry


def handles(node: onnx.NodeProto, operands: list[Entry | None]) -> bool:
    passes_one_on = node.op_type == "Identity" and any(
        isinstance(x, list | Collected) for x in operands
    )
    return operator_of(node) in OPERATORS or passes_one_on


def joined(
    inner: Inner, parts: Sequence[ImportedTensor], axis: int, new_axis: bool
) -> ImportedTensor:
    if new_axis:
        parts = [inner.apply("Unsqueeze", part, np.array([axis]))[0] for part in parts]
    return inner.apply("Concat", *parts, axis=axis)[0]


def convert(node: onnx.NodeProto, operands: list[Entry | None], inner: Inner) -> Entry:
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    if node.op_type in ("SequenceConstruct", "SequenceEmpty"):
        return list(map(tensor, operands))
    first, second, third, *_ = [*operands, None, None]
    if node.op_type == "SplitToSequence":
        axis, keep = attributes.get("axis", 0), attributes.get("keepdims", 1)
        return _split(inner, tensor(first), second, axis, keep)
    if isinstance(first, Collected):
        return _of_collected(node, attributes, first, operands[1:], inner)
    if not isinstance(first, list):
        raise Invalid("its first input is not a sequence")
    if node.op_type == "Identity":
        return first
    if node.op_type == "SequenceLength":
        return ImportedTensor(np.array(len(first)))
    if node.op_type == "ConcatFromSequence":
        return joined(inner, first, attributes["axis"], attributes.get("new_axis", 0))
    if node.op_type == "SequenceInsert":
        at = len(first) if third is None else _known(third).item()
        if abs(at) > len(first):
            raise Invalid(f"position {at} is out of range")
        return [*first[:at], tensor(second), *first[at:]]
    at = range(len(first))[-1 if second is None else _known(second).item()]
    return first[at] if node.op_type == "SequenceAt" else first[:at] + first[at + 1 :]


def _of_collected(
    node: onnx.NodeProto,
    attributes: dict[str, int],
    sequence: Collected,
    others: list[Entry | None],
    inner: Inner,
) -> Entry:
    if node.op_type == "Identity":
        return sequence
    if node.op_type == "SequenceInsert" and not any(others[1:]):
        return replace(sequence, after=(*sequence.after, tensor(others[0])))
    if node.op_type != "ConcatFromSequence" or sequence.rows is None:
        raise Unsupported("this use of a sequence whose length is known only at run time")
    (trips, *shape), new_axis = sequence.rows.declared.shape, attributes.get("new_axis", 0)
    axis = attributes["axis"] % (len(shape) + new_axis)
    order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1)]
    (rows,) = inner.apply("Transpose", sequence.rows, perm=order)
    if not new_axis:
        shape[axis] *= trips
        rows = replace(
            rows, value=inner.emitter.helper(op.reshape(rows.value, shape), inner.serves)
        )
    before, after = (
        [joined(inner, side, axis, bool(new_axis))] if side else []
        for side in (sequence.before, sequence.after)
    )
    return joined(inner, [*before, rows, *after], axis, new_axis=False)


def _known(entry: Entry) -> np.ndarray:
    if not tensor(entry).is_known:
        raise Unsupported("a position or size that is known only at run time")
    return np.asarray(tensor(entry).value)


def _split(
    inner: Inner, x: ImportedTensor, split: Entry | None, axis: int, keep: bool
) -> list[ImportedTensor]:
    extent, sizes = x.declared.shape[axis], np.array(1) if split is None else _known(split)
    if (len(sizes) if sizes.ndim else extent / sizes.item()) > _MOST_PARTS:
        raise Unsupported(f"over {_MOST_PARTS} parts")
    if not sizes.ndim:
        sizes = np.diff([*range(0, extent, sizes.item()), extent])
    parts = inner.apply("Split", x, sizes.astype("int64"), outputs=len(sizes), axis=axis)
    if split is None and not keep:
        return [inner.apply("Squeeze", part, np.array([axis]))[0] for part in parts]
    return parts
