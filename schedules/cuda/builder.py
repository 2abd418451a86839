"""A writer of what one GPU thread does. Its TIR is scalar, and its indices have 32 bits.

Memory moves in aligned words of up to 16 bytes, through the helpers of `instructions.cuh`.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from tvm import ir, tirx

from ...ir.tensor import Tensor, stored_as
from ..builder import Builder, Expr, Index, Memory, bitcast, constant_like, pointer_type
from ..kernel import Stage, ceil_div, round_up
from ..parameters import Slot

Condition: TypeAlias = Expr | bool

WIDEST = 16  # bytes in one access. Every buffer is aligned to this.
TICKETS = 1024  # counters that the engine keeps for blocks that share a tile
_FEWEST_BLOCKS = 256


@dataclass(frozen=True)
class GpuStage(Stage):
    """A kernel with a block for each task. `own_bytes` is a block's shared memory.

    After its buffers it takes the tickets, the guards, where to note a failure, the number of
    guards and the number of the call. Then come the first 32 bits of each slot of the parameter
    block, by value: an instruction reads those from the constant bank, as it does a literal.
    """

    threads: int
    slots: int


@dataclass(frozen=True)
class Global:
    """A buffer in device memory. It is `fresh` if the kernel reads what it wrote there."""

    pointer: ir.Var
    dtype: str
    fresh: bool = False


@dataclass(frozen=True)
class Shared:
    """The block's shared memory from a byte on."""

    start: Index
    dtype: str


def item_bytes(dtype: str) -> int:
    return Tensor((), dtype).nbytes


def words_of(count: int, dtype: str) -> int:
    return ceil_div(count * item_bytes(dtype), 4)


def int32(value: Index) -> Expr:
    return tirx.const(value, "int32") if isinstance(value, int) else value


def widest(most: int, *counts: int) -> int:
    """The largest power of two, up to `most`, that divides all the counts."""
    return math.gcd(most, *counts)


def divide(value: Index, divisor: int) -> tuple[Expr, Expr]:
    """The quotient and remainder of a value that is not negative."""
    if divisor == 1:
        return int32(value), int32(0)
    x, n = int32(value).astype("uint32"), tirx.const(divisor, "uint32")
    return tirx.truncdiv(x, n).astype("int32"), tirx.truncmod(x, n).astype("int32")


def offset_of(coordinates: Sequence[Index], shape: Sequence[int]) -> Expr:
    """The position in a tensor of `shape` that NumPy broadcasting gives these coordinates."""
    flat = int32(0)
    for at, extent in zip(coordinates[len(coordinates) - len(shape) :], shape, strict=True):
        flat = flat * extent + at if extent > 1 else flat
    return flat


def within(value: Expr, extent: int) -> Expr:
    return value.astype("uint32") < tirx.const(extent, "uint32")


def both(*conditions: Condition) -> Condition:
    real = [condition for condition in conditions if condition is not True]
    return tirx.all(*real) if real else True


def choose(condition: Condition, value: Expr, otherwise: float) -> Expr:
    return (
        value
        if condition is True
        else tirx.Select(condition, value, constant_like(value, otherwise))
    )


def pure(dtype: str, name: str, *operands: Index) -> Expr:
    return tirx.call_pure_extern(dtype, name, *map(int32, operands))


def address(array: Memory, at: Index = 0) -> Expr:
    return tirx.address_of(array.load(int32(at)))


class GpuBuilder(Builder):
    def __init__(self, threads: int) -> None:
        super().__init__()
        self.threads, self.shared_bytes = threads, 0
        self.tickets = tirx.Var("tickets", pointer_type("uint32"))
        self._failure = tirx.Var("failure", pointer_type("int32"))
        self._call = tirx.Var("call", "int32")
        self._words: list[ir.Var] = []
        self.thread = self.let(pure("int32", "gpu_thread"))
        self.block = self.let(pure("int32", "gpu_block"))

    def buffer(self, dtype: str, fresh: bool = False) -> Global:
        """Add a pointer. A bool is read and written as a byte."""
        dtype = "uint8" if dtype == "bool" else stored_as(dtype)
        return Global(self.pointer(dtype), dtype, fresh)

    def _read_slot(self, slot: Slot) -> Expr:
        self._words += [
            tirx.Var("slot", "int32") for _ in range(len(self._words), slot.position + 1)
        ]
        word = self._words[slot.position]
        return bitcast(word, "float32") if slot.dtype == "float32" else word

    def reserve(self, end: int) -> None:
        self.shared_bytes = max(self.shared_bytes, round_up(end, WIDEST))

    def array(self, count: int, dtype: str, initial: float | None = None) -> Memory:
        """It stays in registers if only unrolled loops index it."""
        buffer = tirx.decl_buffer((count,), dtype, name="r", scope="local", layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        if initial is not None:
            with self.repeat(count) as at:
                self.store(Memory(buffer), at, tirx.const(initial, dtype))
        return Memory(buffer)

    def call(self, name: str, *operands: Index) -> None:
        self.emit(tirx.Evaluate(tirx.call_extern("int32", name, *map(int32, operands))))

    def result(self, dtype: str, name: str, *operands: Index) -> Expr:
        """Of a helper with an effect, which runs here and once."""
        var = tirx.Var("v", dtype)
        self.emit(tirx.Bind(var, tirx.call_extern(dtype, name, *map(int32, operands))))
        return var

    def barrier(self) -> None:
        self.call("gpu_barrier")

    def fail(self) -> None:
        self.call("gpu_fail", self._failure, self._call)

    def unravel(self, flat: Index, shape: Sequence[int]) -> list[Expr]:
        rest, coordinates = int32(flat), []
        for extent in reversed(shape[1:]):
            rest, coordinate = map(self.let, divide(rest, extent))
            coordinates.append(coordinate)
        return [rest, *reversed(coordinates)] if shape else []

    @contextmanager
    def repeat(self, count: int, unrolled: bool = True) -> Iterator[Expr]:
        if count == 1:
            yield int32(0)
            return
        var, kind = tirx.Var("i", "int32"), tirx.ForKind
        self._scopes.append([])
        yield var
        body = self._close()
        self.emit(
            tirx.For(var, int32(0), int32(count), kind.UNROLLED if unrolled else kind.SERIAL, body)
        )

    @contextmanager
    def each(self, count: int) -> Iterator[Expr]:
        """This thread's item, if each thread of the grid has one."""
        item = self.let(self.block * self.threads + self.thread)
        with self.when(count == round_up(count or 1, self.threads) or item < count):
            yield item

    def read(
        self, memory: Global | Shared, at: Index, count: int, inside: Condition = True
    ) -> list[Expr]:
        """Adjacent elements, aligned to their power-of-two count. Zeros unless `inside`."""
        words = self.array(words_of(count, memory.dtype), "uint32", None if inside is True else 0)
        with self.when(inside):
            self.read_words(words, memory, at, count)
        return self.unpack(words, count, memory.dtype)

    def read_words(self, words: Memory, memory: Global | Shared, at: Index, count: int) -> None:
        """The thread does not wait for them until it unpacks them."""
        self._move("gpu_load", words, memory, at, count)

    def unpack(self, words: Memory, count: int, dtype: str) -> list[Expr]:
        return [self.let(element(words, lane, dtype)) for lane in range(count)]

    def write(self, memory: Global | Shared, at: Index, values: Sequence[Expr]) -> None:
        packed = _words(values, item_bytes(memory.dtype))
        words = self.array(len(packed), "uint32")
        for position, word in enumerate(packed):
            self.store(words, int32(position), word)
        self._move("gpu_store", words, memory, at, len(values))

    def _move(
        self, name: str, words: Memory, memory: Global | Shared, at: Index, count: int
    ) -> None:
        size = item_bytes(memory.dtype)
        width = min(WIDEST, count * size)
        for done in range(0, count * size, width):
            part = address(words, done // 4)
            if isinstance(memory, Shared):
                self.call(f"{name}_shared<{width}>", part, memory.start + at * size + done)
            else:
                suffix = "_fresh" if memory.fresh and name == "gpu_load" else ""
                self.call(f"{name}{suffix}<{width}>", part, memory.pointer, at + done // size)

    def finish(self, tasks: int, distinct: bool = False) -> GpuStage:
        """`distinct` promises that no thread reads what another one writes."""
        guards, count = tirx.Var("guards", pointer_type("uint64")), tirx.Var("count", "int32")
        is_due = tirx.call_extern("bool", "gpu_is_due", guards, count)
        params = [
            *self._params,
            self.tickets,
            guards,
            self._failure,
            count,
            self._call,
            *self._words,
        ]
        func = tirx.PrimFunc(params, tirx.IfThenElse(is_due, self._close(), None))
        func = func.with_attr("tirx.noalias", distinct)
        return GpuStage(func, max(tasks, 1), self.shared_bytes, self.threads, len(self._words))


def _words(values: Sequence[Expr], size: int) -> list[Expr]:
    bits = [bitcast(x, f"uint{8 * size}") for x in values]
    if size == 8:
        return [(x >> constant_like(x, shift)).astype("uint32") for x in bits for shift in (0, 32)]
    words = [x.astype("uint32") for x in bits[:: 4 // size]]
    for lane, x in enumerate(bits):
        at, byte = divmod(lane * size, 4)
        if byte:
            words[at] |= x.astype("uint32") << constant_like(words[at], 8 * byte)
    return words


def element(words: Memory, lane: int, dtype: str) -> Expr:
    size = item_bytes(dtype)
    if size == 8:
        low, high = (words.load(int32(2 * lane + at)).astype("uint64") for at in (0, 1))
        return bitcast(low | (high << constant_like(high, 32)), dtype)
    word = words.load(int32(lane * size // 4))
    return bitcast(
        (word >> constant_like(word, lane * size % 4 * 8)).astype(f"uint{8 * size}"), dtype
    )


def spread_over(items: int) -> tuple[GpuBuilder, int]:
    """A builder for a thread an item, and how many blocks. Little work gets small blocks."""
    threads = next((n for n in (256, 128) if items >= n * _FEWEST_BLOCKS), 64)
    return GpuBuilder(threads), ceil_div(items, threads)
