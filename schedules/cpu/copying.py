"""Kernels that only move runs of bytes."""

import functools
import itertools
from collections.abc import Collection, Sequence

from tvm import tirx

from ...ir.extents import Size, is_fixed, maximum
from ...ir.tensor import Tensor
from ..builder import Builder, Index, Memory, index, unravel, within
from ..kernel import CACHE_LINE, Kernel, ceil_div
from ..parameters import Scalar
from .instructions import VectorUnit

_TASK_BYTES = 16384


def concatenate(
    rows: Size, row_bytes: Sequence[Size], placed: Collection[int], unit: VectorUnit
) -> Kernel:
    """Each output row is the same row of every operand, end to end."""
    builder, total = Builder(), sum(row_bytes)
    sources = {at: builder.argument("uint8") for at in range(len(row_bytes)) if at not in placed}
    if not sources:
        return Kernel("concat", ())
    output = builder.argument("uint8")
    starts = [0, *itertools.accumulate(row_bytes)]
    # A long row, as when the first axis is joined, is split so that threads can share it.
    parts = ceil_div(functools.reduce(maximum, (row_bytes[at] for at in sources)), _TASK_BYTES)
    with builder.loop(builder.begin, builder.end) as task:
        row, part = map(builder.let, unravel(task, (rows, parts)))
        for at, source in sources.items():
            length, start = row_bytes[at], starts[at]
            whole, rest = divmod(length, _TASK_BYTES)
            read, written = (
                row * length + part * _TASK_BYTES,
                row * total + start + part * _TASK_BYTES,
            )
            for size, condition in (
                (whole and _TASK_BYTES, part < whole),
                (rest, tirx.EQ(part, index(whole))),
            ):
                if size:
                    with builder.when(condition):
                        _copy(builder, source, read, output, written, size, unit)
    return Kernel("concat", (builder.finish(rows * parts),))


def gather(
    outer: Size, extent: Scalar, row_bytes: Size, count: Size, index_dtype: str, unit: VectorUnit
) -> Kernel:
    """Picks `count` rows of `extent`, in each of `outer` blocks. Negative indices count back."""
    builder = Builder()
    table, indices = builder.argument("uint8"), builder.argument(index_dtype)
    output, rows = builder.argument("uint8"), builder.scalar(extent, "int64")
    with builder.loop(builder.begin, builder.end) as task:
        block, position = unravel(task, (outer, count))
        given = builder.let(indices.load(position).astype("int64"))
        row = builder.let(tirx.Select(given < 0, given + rows, given))
        with builder.when(within(row, rows)):
            start = (block * rows + row) * row_bytes
            _copy(builder, table, start, output, task * row_bytes, row_bytes, unit)
        with builder.when(tirx.Not(within(row, rows))):
            builder.fail()
    return Kernel("gather", (builder.finish(outer * count),))


def collect(result: Tensor, row: Tensor, unit: VectorUnit, *, position: Size) -> Kernel:
    """Writes one row of its result, and leaves the others as earlier trips of a loop wrote them."""
    builder = Builder()
    source, output = builder.argument("uint8"), builder.argument("uint8")
    _copy(builder, source, 0, output, position * row.nbytes, row.nbytes, unit)
    return Kernel("concat", (builder.finish(1),))


def sweep(nbytes: int) -> Kernel:
    """Reads every cache line. Pages that were never written would all be one page of zeros."""
    builder, tasks = Builder(), ceil_div(nbytes, _TASK_BYTES)
    memory, lines = builder.argument("uint8"), _TASK_BYTES // CACHE_LINE
    stop = tirx.min(builder.end * lines, ceil_div(nbytes, CACHE_LINE))
    with builder.loop(builder.begin * lines, stop) as line:
        at = line * CACHE_LINE
        with builder.when(tirx.EQ(memory.load(at), tirx.const(0, "uint8"))):
            builder.store(memory, at, tirx.const(1, "uint8"))
    return Kernel("sweep", (builder.finish(tasks),))


def _copy(
    builder: Builder,
    source: Memory,
    read: Index,
    output: Memory,
    written: Index,
    size: Size,
    unit: VectorUnit,
) -> None:
    if not is_fixed(size):
        ends = output.address(written), source.address(read)
        pointers = (tirx.reinterpret("handle", address) for address in ends)
        builder.emit(tirx.Evaluate(tirx.call_extern("handle", "memcpy", *pointers, index(size))))
        return
    for at, width in builder.pieces(size, 4 * unit.lanes):
        builder.store(output, written + at, source.load(read + at, width))
