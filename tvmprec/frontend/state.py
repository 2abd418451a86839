"""Pairs inputs with the outputs that feed them, and settles their shapes."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from ..ir.extents import Shape, Size, Symbol, choose, is_fixed, maximum, symbols_in, value_of
from ..ir.state import Growth, State
from ..ir.tensor import Tensor
from ..runtime.dims import Dim, ends, usual
from ..runtime.info import TensorInfo
from ..support.errors import Error, nearest, shape_text
from .emitter import SizedEmitter
from .model import Declared, checked_shape, declared, declared_inputs
from .source import Shapes


def pair_state(model: onnx.ModelProto, patterns: Mapping[str, str] | None) -> dict[str, str]:
    """By input, in the model's order. One that matches but has no output stays an input."""
    inputs = {x.name: x for x in declared_inputs(model)}
    outputs = {x.name: x for x in map(declared, model.graph.output)}
    pairs: dict[str, str] = {}
    for source, target in (patterns or {}).items():
        wanted = _matches(source, target, list(inputs))
        found = {name: output for name, output in wanted.items() if output in outputs}
        if not found:
            output = next(iter(wanted.values()))
            raise Error(
                f"The state {source!r} is to come from {output!r}, which is no output. "
                f"The nearest are {nearest(output, outputs)}."
            )
        for name, output in found.items():
            if pairs.setdefault(name, output) != output:
                raise Error(f"The state {name!r} is paired with two outputs. Keep one.")
            if inputs[name].dtype != outputs[output].dtype:
                alike = [x.name for x in outputs.values() if x.dtype == inputs[name].dtype]
                raise Error(
                    f"The state {name!r} is {inputs[name].dtype}, but {output!r} is "
                    f"{outputs[output].dtype}. Pair it with an output of its type"
                    + (f", such as {nearest(output, alike)}." if alike else ".")
                )
    return {name: pairs[name] for name in inputs if name in pairs}


def _matches(source: str, target: str, inputs: list[str]) -> dict[str, str]:
    if source in inputs:
        return {source: target}
    if source.count("*") != target.count("*"):
        raise Error(f"The state {source!r} and its output {target!r} need equally many *.")
    pattern = re.compile("(.*?)".join(map(re.escape, source.split("*"))), re.DOTALL)
    found = {}
    for name in inputs:
        if match := pattern.fullmatch(name):
            parts = zip(target.split("*"), [*match.groups(), ""], strict=True)
            found[name] = "".join(literal + matched for literal, matched in parts)
    if not found:
        raise Error(
            f"The state {source!r} matches no input. The nearest are {nearest(source, inputs)}."
        )
    return found


def state_inputs(
    model: onnx.ModelProto,
    pairs: Mapping[str, str],
    others: Sequence[TensorInfo],
    shapes: Shapes,
    max_length: int,
) -> list[TensorInfo]:
    """An axis that grows becomes a range from 0. The others follow `shapes` or the other inputs."""
    inputs = {x.name: x for x in declared_inputs(model)}
    outputs = {x.name: x for x in map(declared, model.graph.output)}
    given = {name: checked_shape(inputs[name], shapes[name]) for name in pairs if name in shapes}
    known: dict[int | str, int | Dim] = {}
    for name, sizes in [*((x.name, x.axes) for x in others), *given.items()]:
        known |= dict(zip(inputs[name].shape or (), sizes, strict=False))
    known = _head_sizes(model, inputs) | known
    known.pop("?", None)
    found = []
    for name, output in pairs.items():
        value = inputs[name]
        listed = [n if isinstance(n, int) else known.get(n) for n in value.shape or ()]
        axes = list(given.get(name, listed))
        if value.shape is None and name not in given:
            raise Error(f"The state {name!r} has no shape. Give it one in `shapes` or --shape.")
        axis = _growing_axis(value, outputs[output], axes)
        # Where a mask and the grown cache meet, the one that is typically longer gives the axis.
        grown = known.get((outputs[output].shape or "?" * len(axes))[axis or 0], 1) if axes else 1
        entries = min(max(usual(grown) - 1, 0), max_length)
        settled = [
            Dim(0, max_length, entries) if at == axis else n or 0 for at, n in enumerate(axes)
        ]
        dtype = "float32" if value.dtype == "bfloat16" else value.dtype
        found.append(TensorInfo.of(name, dtype, settled))
    return found


def _growing_axis(
    value: Declared, output: Declared, axes: Sequence[int | Dim | None]
) -> int | None:
    loose = [at for at, n in enumerate(axes) if n in (None, 0) or ends(n)[0] < ends(n)[1]]
    before, after = (x.shape or ("?",) * len(axes) for x in (value, output))
    if len(after) != len(axes):
        raise _misfit(value.name, before, output.name, after)
    stays = [at for at in loose if after[at] == before[at] != "?"]
    if stays or loose[1:]:
        raise Error(
            f"The state {value.name!r} ({shape_text(before)}) needs one size on axis "
            f"{(stays or loose)[0]}, since only the axis that grows may vary. Give it in `shapes` "
            "or --shape, for the state or for an input that shares that axis."
        )
    return loose[0] if loose else None


def _head_sizes(model: onnx.ModelProto, inputs: Mapping[str, Declared]) -> dict[int | str, int]:
    """ONNX Runtime GenAI leaves that axis of a cache symbolic."""
    shapes = {x.name: declared(x).shape for x in model.graph.value_info}
    sizes: dict[int | str, int] = {}
    for node in model.graph.node:
        if node.op_type == "GroupQueryAttention" and node.input[3:] and node.input[3] in inputs:
            heads = next((x.i for x in node.attribute if x.name == "num_heads"), 0)
            cache, result = inputs[node.input[3]].shape, shapes.get(node.output[0])
            if cache and result and isinstance(result[-1], int) and heads > 0:
                sizes[cache[-1]] = result[-1] // heads
    return sizes


def _misfit(name: str, shape: Sequence[object], output: str, other: Sequence[object]) -> Error:
    return Error(
        f"The state {name!r} is {shape_text(shape)}, but {output!r} is {shape_text(other)}. "
        "They may differ only on an axis that grows. Pair it with another output."
    )


def checked_state(
    emitter: SizedEmitter, name: str, output: str, before: Shape, after: Tensor
) -> State:
    """Each run checks that the output, unless it is empty, fits the state."""
    axis = next((at for at, n in enumerate(before) if not is_fixed(n)), None)
    state, size = State(name, output, axis), math.prod(after.shape)
    if size == 0 and len(before) == len(after.shape):
        return state
    pairs = [(a, b) for a, b in zip(before, after.shape, strict=False) if is_fixed(a)]
    if len(before) != len(after.shape) or any(is_fixed(b) and a != b for a, b in pairs):
        raise _misfit(name, before, output, after.shape)
    for a, b in pairs:
        text = f"The state {name!r} has an axis of {{}}, but {output!r} has {{}}. Check the inputs."
        emitter.require_in_words(choose(size - 1, maximum(a - b, b - a), 0), text, a, b)
    if axis is None:
        return state
    if after.shape[axis] == before[axis]:
        raise Error(f"Axis {axis} of the state {name!r} does not grow. Give its size in `shapes`.")
    text = (
        f"The cache is full: it would have {{}} entries, and max_length is {emitter.max_length}. "
        "Reset or truncate it, or compile with a larger max_length (--max-length)."
    )
    emitter.require_in_words(after.shape[axis] - emitter.max_length, text, after.shape[axis])
    return replace(state, growth=_growth(before[axis].factor, after.shape[axis]))


def _growth(before: Symbol, after: Size) -> Growth:
    """It appends if, at its bound, it still adds as much as it does to an empty cache."""
    if before not in symbols_in([after]):
        return Growth.REPLACES
    others = {x.number: min(max(x.low, 1), x.high) for x in after.symbols}
    added = {value_of(after, others | {before.number: n}) - n for n in (0, before.high)}
    return Growth.APPENDS if len(added) == 1 and min(added) > 0 else Growth.DROPS


def check_masks(
    emitter: SizedEmitter,
    model: onnx.ModelProto,
    shapes: Mapping[str, Shape],
    lengths: Mapping[State, Shape],
) -> None:
    """An input's axis that is named as a grown cache's must be as long. `lengths` are outputs'."""
    outputs = {x.name: x.shape for x in map(declared, model.graph.output)}
    grown = {
        names[x.axis]: shape[x.axis]
        for x, shape in lengths.items()
        if x.axis is not None and (names := outputs[x.output]) and isinstance(names[x.axis], str)
    }
    grown.pop("?", None)
    for value in declared_inputs(model):
        for name, size in zip(value.shape or (), shapes[value.name], strict=False):
            if name in grown and value.name not in {x.input for x in lengths}:
                text = (
                    f"Input {value.name!r} has a length of {{}}. Make it {{}}, to cover the cache "
                    "and this run's own entries."
                )
                if is_fixed(size):
                    raise Error(
                        f"Input {value.name!r} grows with the cache, but has a fixed length. Give "
                        f"it a range, such as tvmprec.Dim(1, {emitter.max_length})."
                    )
                excess = maximum(size - grown[name], grown[name] - size)
                emitter.require_in_words(excess, text, size, grown[name])


def for_steps(inputs: Sequence[TensorInfo]) -> list[TensorInfo]:
    """Beside a cache, most runs are single steps. Products get other knobs for prompts."""

    def axis(n: int | Dim) -> int | Dim:
        return replace(n, typical=n.low) if isinstance(n, Dim) and n.typical is None else n

    return [TensorInfo.of(x.name, x.dtype, list(map(axis, x.axes))) for x in inputs]
