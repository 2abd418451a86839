"""Kernels in which each step depends on the one before. Only independent rows run in parallel."""

import math
from collections.abc import Callable

from tvm import tirx

from ...ir.algorithm import Algorithm
from ...ir.extents import is_fixed, most
from ...ir.tensor import Tensor
from ..builder import Builder, Expr, index, splat, unravel, within
from ..kernel import Kernel, Stage, ceil_div
from .copying import collect
from .instructions import VectorUnit
from .ranking import sort_rows, suppress, top_k

CALL_BACK = "call back"  # the label of that kernel
_TASK_ELEMENTS = 4096


def _keeping_nan(pick: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """`pick` gives its second operand where either is NaN."""
    return lambda a, b: (
        tirx.Select(tirx.isnan(a), a, pick(a, b)) if "float" in str(a.ty.dtype) else pick(a, b)
    )


_COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {
    "add": tirx.Add,
    "max": _keeping_nan(tirx.Max),
    "min": _keeping_nan(tirx.Min),
    "mul": tirx.Mul,
    "none": lambda _, new: new,
}


def accumulate(
    result: Tensor,
    _: Tensor,
    unit: VectorUnit,
    *,
    axis: int,
    multiplies: bool,
    exclusive: bool,
    reverse: bool,
) -> Kernel:
    """Running sums or products. A task takes a vector of the axes that follow `axis`."""
    builder, extent = Builder(), result.shape[axis]
    outer, inner = math.prod(result.shape[:axis]), math.prod(result.shape[axis + 1 :])
    source, output = builder.argument(result.dtype), builder.argument(result.dtype)
    width = 2 * unit.lanes
    (whole, rest), strips = divmod(inner, width), ceil_div(inner, width)
    with builder.loop(builder.begin, builder.end) as task:
        block, strip = map(builder.let, unravel(task, (outer, strips)))
        for size, condition in ((whole and width, strip < whole), (rest, strip >= whole)):
            if not size:
                continue
            with builder.when(condition), builder.loop(0, 1 if is_fixed(size) else size) as lane:
                lanes = size if is_fixed(size) else 1
                total = builder.register(splat(tirx.const(int(multiplies), result.dtype), lanes))
                with builder.loop(0, extent) as step:
                    row = block * extent + (extent - 1 - step if reverse else step)
                    at, before = row * inner + strip * width + lane, builder.let(total.load(0))
                    after = _COMBINE["mul" if multiplies else "add"](before, source.load(at, lanes))
                    builder.assign(total, after)
                    builder.store(output, at, before if exclusive else total.load(0))
    return Kernel("accumulate", (builder.finish(outer * strips),))


def scatter(
    result: Tensor, _: Tensor, rows: Tensor, updates: Tensor, unit: VectorUnit, *, reduction: str
) -> Kernel:
    """Copies the data, then combines each update with its row, in order."""
    dtype, width = (
        result.dtype.replace("bool", "uint8"),
        math.prod(updates.shape[len(rows.shape) :]),
    )

    def stage(copies: bool) -> Stage:
        builder = Builder()
        data, places, new, output = map(builder.argument, (dtype, "int64", dtype, dtype))
        if copies:
            stop = tirx.min(builder.end * _TASK_ELEMENTS, result.size)
            with builder.loop(builder.begin * _TASK_ELEMENTS, stop) as at:
                builder.store(output, at, data.load(at))
            return builder.finish(ceil_div(result.size, _TASK_ELEMENTS))
        # Updates may meet in a row, so tasks divide the columns. LLVM vectorizes along them.
        share = 16 * unit.lanes
        with builder.loop(0, rows.size) as number:
            row = builder.let(places.load(number))
            with builder.when(tirx.Not(within(row, result.size // width))):
                builder.fail()
            with builder.when(within(row, result.size // width)):
                columns = (builder.begin * share, tirx.min(builder.end * share, width))
                with builder.loop(*columns if most(width) > share else (0, width)) as column:
                    old, update = (
                        output.load(row * width + column),
                        new.load(number * width + column),
                    )
                    builder.store(output, row * width + column, _COMBINE[reduction](old, update))
        return builder.finish(ceil_div(width, share))

    return Kernel("scatter", (stage(True), stage(False)))


def nonzero(result: Tensor, _: Tensor, unit: VectorUnit) -> Kernel:
    """The positions of the true flags, then zeros."""
    builder = Builder()
    flags, output = builder.argument("uint8"), builder.argument("int64")
    count = builder.register(index(0))
    with builder.loop(0, result.size) as at:
        builder.store(output, count.load(0), at)  # The next one overwrites it unless it is true.
        builder.assign(count, count.load(0) + (flags.load(at).astype("int64") & index(1)))
    with builder.loop(builder.let(count.load(0)), result.size) as at:
        builder.store(output, at, index(0))
    return Kernel("nonzero", (builder.finish(1),))


def call_back(result: Tensor, _: Tensor, function: Tensor, unit: VectorUnit) -> Kernel:
    """Lets the function at an address compute the result. One task runs on the caller's thread."""
    builder = Builder()
    source, address, output = map(builder.argument, (result.dtype, function.dtype, result.dtype))
    arguments = (address.load(0), source.address(0), output.address(0), index(result.size))
    succeeded = builder.let(tirx.call_extern("int32", "rt_call_back", *arguments, builder.sizes()))
    with builder.when(tirx.NE(succeeded, tirx.const(1, "int32"))):
        builder.fail()
    return Kernel(CALL_BACK, (builder.finish(1),))


def sequential(spec: Algorithm, unit: VectorUnit) -> Kernel:
    templates: list[Callable[..., Kernel]]
    templates = [accumulate, call_back, collect, nonzero, scatter, sort_rows, suppress, top_k]
    template = next(template for template in templates if template.__name__ == spec.name)
    return template(spec.result, *spec.operands, unit, **dict(spec.settings))
