"""A small writer of TIR loop nests.

The tuned templates state their loops directly. Schedule primitives need loops that divide evenly,
and would turn every tail and border into a slow path.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from tvm import ir, tirx

from ..ir.extents import Extent, Size, Symbol, computed, is_fixed, most
from ..ir.tensor import Tensor, stored_as
from ..ir.variables import as_expr, extent_named
from .kernel import CACHE_LINE, Stage, ceil_div, round_up
from .parameters import Parameter, Scalar, Slot

Expr: TypeAlias = ir.Expr
Index: TypeAlias = Expr | int | Extent

OPAQUE = "tvmprec_opaque"  # an identity that code generation defines
FENCE = "tvmprec_fence"  # likewise, an instruction that does nothing
PINNED = "tvmprec_pinned"  # likewise, an identity on a whole register of int32
_UNBOUNDED = 1 << 40
_SIZE_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "choose": lambda test, a, b: tirx.Select(test >= 0, a, b),
    "floordiv": lambda a, b: tirx.floordiv(a, tirx.max(b, 1)),
    "max": tirx.max,
    "min": tirx.min,
}


def index(value: Index) -> Expr:
    return as_expr(value) if isinstance(value, int | Extent) else value


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def element_type(value: Expr) -> str:
    return str(value.ty.dtype).partition("x")[0]


def lanes_of(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def cast(value: Expr, dtype: str) -> Expr:
    return value.astype(vector_type(dtype, lanes_of(value)))


def bitcast(value: Expr, dtype: str) -> Expr:
    """Reinterpret each lane as another type of the same width."""
    return tirx.reinterpret(vector_type(dtype, lanes_of(value)), value)


def rounded(x: Expr) -> Expr:
    """To the nearest int32."""
    return tirx.call_llvm_pure_intrin(vector_type("int32", lanes_of(x)), "llvm.lrint", x)


def splat(value: Expr, lanes: int) -> Expr:
    return value if lanes == lanes_of(value) else tirx.Broadcast(value, lanes)


def constant_like(value: Expr, number: float) -> Expr:
    """A constant of the same type as `value`."""
    return splat(tirx.const(number, element_type(value)), lanes_of(value))


def first_lanes(vectors: Sequence[Expr], count: int) -> Expr:
    """The first `count` lanes of vectors laid end to end."""
    if len(vectors) == 1 and lanes_of(vectors[0]) == count:
        return vectors[0]
    return tirx.Shuffle(list(vectors), list(range(count)))


def picked(vectors: Sequence[Expr], order: Sequence[int]) -> Expr:
    """These lanes of vectors laid end to end. They may repeat."""
    # TVM refuses a result with more lanes than its sources have.
    copies = ceil_div(len(order), sum(map(lanes_of, vectors)))
    return tirx.Shuffle(list(vectors) * copies, list(order))


def interleave(vectors: Sequence[Expr]) -> Expr:
    """Every vector's first lane, then every vector's second, and so on."""
    lanes = lanes_of(vectors[0])
    order = [at * lanes + lane for lane in range(lanes) for at in range(len(vectors))]
    return tirx.Shuffle(list(vectors), order) if len(vectors) > 1 else vectors[0]


def lane_range(vector: Expr, start: int, stop: int) -> Expr:
    return (
        tirx.Shuffle([vector], list(range(start, stop)))
        if stop - start < lanes_of(vector)
        else vector
    )


def unravel(flat: Index, shape: Sequence[Size]) -> list[Expr]:
    """The row-major coordinates of a non-negative position."""
    rest, coordinates = tirx.Cast("uint64", index(flat)), []  # Unsigned division is cheaper.
    for axis in reversed(range(1, len(shape))):
        if is_fixed(shape[axis]):
            divisor = tirx.const(max(shape[axis], 1), "uint64")
            coordinates.append(tirx.truncmod(rest, divisor))
            rest = tirx.truncdiv(rest, divisor)
        else:
            whole = _quotient(rest, shape[axis], most(math.prod(shape[: axis + 1])))
            coordinates.append(rest - whole * index(shape[axis]).astype("uint64"))
            rest = whole
    return [value.astype("int64") for value in [rest, *reversed(coordinates)]] if shape else []


def _quotient(number: Expr, divisor: Extent, limit: int) -> Expr:
    """Of a number up to `limit`. A product with the reciprocal is exact with so many bits."""
    shift = limit.bit_length() + most(divisor).bit_length()
    if shift + limit.bit_length() > 63:
        return tirx.truncdiv(number, tirx.max(index(divisor), 1).astype("uint64"))
    return number * index(2**shift // divisor + 1).astype("uint64") >> tirx.const(shift, "uint64")


def ravel(coordinates: Sequence[Index], shape: Sequence[Size]) -> Expr:
    flat = index(0)
    for coordinate, extent in zip(coordinates, shape, strict=True):
        flat = flat * extent + coordinate
    return flat


def ravel_broadcast(coordinates: Sequence[Index], shape: Sequence[Size]) -> Expr:
    """The position in a tensor of `shape` that NumPy broadcasting gives these coordinates."""
    trailing = coordinates[len(coordinates) - len(shape) :]
    return ravel([0 if n == 1 else at for at, n in zip(trailing, shape, strict=True)], shape)


def within(value: Expr, extent: Index) -> Expr:
    """`0 <= value < extent` in one comparison."""
    return tirx.Cast("uint64", value) < index(extent).astype("uint64")


def pointer_type(dtype: str) -> ir.PointerType:
    return ir.PointerType(ir.PrimType(dtype), "global")


@dataclass(frozen=True)
class Memory:
    """A flat buffer that promises no alignment."""

    buffer: ir.Var
    start: Index = 0

    def after(self, count: Index) -> "Memory":
        return Memory(self.buffer, self.start + count)

    def load(self, at: Index, lanes: int = 1) -> Expr:
        return tirx.BufferLoad(self.buffer, [_span(self.start + at, lanes)])

    def address(self, at: Index) -> Expr:
        """As an integer, since TIR cannot select between pointers."""
        return tirx.reinterpret("uint64", tirx.address_of(self.load(at)))


def _span(at: Index, lanes: int) -> Expr:
    return index(at) if lanes == 1 else tirx.Ramp(index(at), index(1), lanes)


class Builder:
    """Writes one stage."""

    def __init__(self) -> None:
        self._params: list[ir.Var] = []
        self._scopes: list[list[tirx.Stmt]] = [[]]
        self._own, self._own_bytes = tirx.Var("own", pointer_type("int32")), CACHE_LINE
        self._block = tirx.Var("parameters", pointer_type("int64"))
        self._sizes = tirx.Var("sizes", pointer_type("int64"))
        self._slots: dict[Slot, Expr] = {}
        self.begin, self.end = tirx.Var("begin", "int64"), tirx.Var("end", "int64")

    def emit(self, statement: tirx.Stmt) -> None:
        self._scopes[-1].append(statement)

    def pointer(self, dtype: str) -> ir.Var:
        """Add a pointer to the stage's arguments."""
        self._params.append(tirx.Var(f"p{len(self._params)}", pointer_type(dtype)))
        return self._params[-1]

    def argument(self, dtype: str) -> Memory:
        """Add a pointer and view what it points to."""
        return self.view(self.pointer(stored_as(dtype)), dtype)

    def scalar(self, number: Scalar, dtype: str = "float32") -> Expr:
        """A literal, or a slot of the call's parameter block."""
        assert not isinstance(number, Parameter), "only a launch gives a parameter its slot"
        if isinstance(number, Extent):
            return index(number).astype(dtype)
        if not isinstance(number, Slot):
            return tirx.const(number, dtype)
        if number not in self._slots:
            self._slots[number] = self._read_slot(number)
        return self._slots[number].astype(dtype)

    def _read_slot(self, slot: Slot) -> Expr:
        """Once, ahead of every loop that is open."""
        inner, self._scopes = self._scopes[1:], self._scopes[:1]
        stride = Tensor((), "int64").nbytes // Tensor((), slot.dtype).nbytes
        value = self.let(self.view(self._block, slot.dtype).load(slot.position * stride))
        self._scopes += inner
        return value

    def view(self, address: Expr, dtype: str) -> Memory:
        """TVM tells LLVM that views never overlap. If the stage writes there, use `after`."""
        if not isinstance(address.ty, ir.PointerType):
            address = tirx.reinterpret(pointer_type(stored_as(dtype)), address)
        buffer = tirx.decl_buffer((index(_UNBOUNDED),), stored_as(dtype), layout=None)
        self.emit(tirx.DeclBuffer(buffer, data=address))
        return Memory(buffer)

    def local(self, count: Size, dtype: str = "float32") -> Memory:
        """Room in the thread's own memory, which stays in its cache from task to task."""
        address = self.view(self._own, "int32").address(self._own_bytes // 4)
        self._own_bytes += round_up(Tensor((most(count),), dtype).nbytes, CACHE_LINE)
        return self.view(address, dtype)

    def register(self, initial: Expr) -> Memory:
        """A mutable value at position 0, which LLVM keeps in a register."""
        buffer = tirx.decl_buffer((1,), str(initial.ty.dtype), scope="local", layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        self.assign(Memory(buffer), initial)
        return Memory(buffer)

    def assign(self, register: Memory, value: Expr) -> None:
        self.emit(tirx.BufferStore(register.buffer, value, [index(0)]))

    def store(self, memory: Memory, at: Index, value: Expr) -> None:
        self.emit(
            tirx.BufferStore(memory.buffer, value, [_span(memory.start + at, lanes_of(value))])
        )

    def store_first(self, memory: Memory, at: Index, value: Expr, count: Expr | None) -> None:
        """Only `count` lanes, unless that is None."""
        if count is None:
            self.store(memory, at, value)
            return
        self.store(spill := self.local(lanes_of(value), element_type(value)), 0, value)
        with self.loop(0, count) as lane:
            self.store(memory, at + lane, spill.load(lane))

    def sizes(self) -> Expr:
        """The address of the table of symbols."""
        return self.view(self._sizes, "int64").address(0)

    def let(self, value: Index) -> Expr:
        value = index(value)
        # TVM crashes when it analyses a bound vector comparison.
        if isinstance(value, tirx.IntImm | ir.Var) or element_type(value) == "bool":
            return value
        var = tirx.Var("v", value.ty)
        self.emit(tirx.Bind(var, value))
        return var

    def kept(self, value: Expr) -> Expr:
        """For a step of a chain: TVM substitutes each `let` into the next, exponentially."""
        return value if element_type(value) == "bool" else self.register(value).load(0)

    def opaque(self, value: Index) -> Expr:
        """Hides how an index was computed. LLVM would compute a `min` anew in the inner loops."""
        return self.let(tirx.call_pure_extern("int64", OPAQUE, index(value)))

    def pinned(self, vector: Expr) -> Expr:
        """Keeps its turn among the pinned. LLVM would reorder integer sums until they spill."""
        return self.kept(tirx.call_extern(str(vector.ty.dtype), PINNED, vector))

    def fence(self) -> None:
        """No load and no vector register crosses it, so what follows has all the registers."""
        self.emit(tirx.Evaluate(tirx.call_extern("int32", FENCE)))

    def prefetch(self, address: Expr) -> None:
        """Start moving a cache line to L2. Any address is safe."""
        read, locality, data = (tirx.const(n, "int32") for n in (0, 2, 1))
        pointer = tirx.reinterpret("handle", address)
        call = tirx.call_llvm_intrin("void", "llvm.prefetch", pointer, read, locality, data)
        self.emit(tirx.Evaluate(call))

    def carried(self) -> Memory:
        """An int32 that starts at 0 in each thread, and lasts as long as the stage runs."""
        return self.view(self._own, "int32").after(1)

    def fail(self) -> None:
        self.store(self.view(self._own, "int32"), 0, tirx.const(1, "int32"))

    @contextmanager
    def loop(self, start: Index, stop: Index) -> Iterator[Expr]:
        if isinstance(start, int) and isinstance(stop, int) and stop - start == 1:
            yield index(start)
            return
        var = tirx.Var("i", "int64")
        self._scopes.append([])
        yield var
        body = self._close()
        self.emit(tirx.For(var, index(start), index(stop) - start, tirx.ForKind.SERIAL, body))

    def pieces(self, extent: Size, width: int, smallest: int = 1) -> Iterator[tuple[Expr, int]]:
        """Yields a start and a width: once in a loop over the whole pieces, once for the rest.

        A rest that varies is a multiple of `smallest`, and is done in pieces of a few widths.
        """
        whole, rest = divmod(extent, width)
        if whole:
            with self.loop(0, whole) as at:
                yield at * width, width
        if not is_fixed(rest):
            narrower = smallest << max(0, (width // smallest).bit_length() - 3 + (smallest > 1))
            for at, lanes in self.pieces(rest, narrower, smallest):
                yield at + whole * width, lanes
        elif rest:
            yield index(whole * width), rest

    @contextmanager
    def when(self, condition: Expr | bool) -> Iterator[None]:
        if condition is True:
            yield
            return
        self._scopes.append([])
        yield
        body = self._close()
        self.emit(tirx.IfThenElse(condition, body, None))

    def finish(self, tasks: Size) -> Stage:
        params = [*self._params, self._block, self._sizes, self._own, self.begin, self.end]
        body, self._scopes = self._close(), [[]]
        self._bind_extents(tirx.analysis.undefined_vars(body, params))
        self.emit(body)
        func = tirx.PrimFunc(params, self._close(), ir.PrimType("int32"))
        return Stage(func, tasks, self._own_bytes)

    def _bind_extents(self, variables: Sequence[ir.Var]) -> None:
        """Computes them from the table of symbols, once, ahead of every loop."""
        extents = {x: extent for x in variables if (extent := extent_named(x.name)) is not None}
        table = self.view(self._sizes, "int64") if extents else None

        def read(symbol: Symbol) -> Expr:
            assert table is not None
            return self.let(table.load(symbol.number))

        def apply(name: str, *arguments: Index) -> Expr:
            return self.kept(_SIZE_FUNCTIONS[name](*map(self.let, arguments)))

        for variable, extent in extents.items():
            self.emit(tirx.Bind(variable, self.opaque(computed(extent, read, apply))))

    def _close(self) -> tirx.Stmt:
        statements = self._scopes.pop() or [tirx.Evaluate(0)]
        return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)


def reduced(builder: Builder, combine: Callable[[Expr, Expr], Expr], vector: Expr) -> Expr:
    """Of all lanes, whose number is a power of two."""
    total = builder.let(vector)
    while half := lanes_of(total) // 2:
        total = builder.let(combine(lane_range(total, 0, half), lane_range(total, half, 2 * half)))
    return total
