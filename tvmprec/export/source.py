"""The program as C tables, and the library's header."""

import json
from collections.abc import Iterable, Sequence
from importlib import resources

from ..errors import shape_text
from ..runtime.info import INFO_SECTION, PLAN_SECTION, LibraryInfo
from ..runtime.tensors import DTYPE_CODES, TensorInfo
from ..schedules.kernel import OVERREAD_BYTES
from .memory import ALIGNMENT, MemoryPlan
from .program import Buffer, Program

WEIGHTS_FILE, INFO_FILE, PLAN_FILE = "weights.bin", "info.json", "plan.json.z"
_PLAIN = set(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_ ./:-")


def runtime_file(name: str, prefix: str) -> str:
    text = resources.files("tvmprec.runtime").joinpath(name).read_text()
    return text.replace("tvmprec_", f"{prefix}_")


def header(info: LibraryInfo) -> str:
    def line(kind: str, at: int, tensor: TensorInfo) -> str:
        # Neither the start or end of a comment nor a trigraph survives this.
        name = json.dumps(tensor.name).replace("*", r"\u002a").replace("??", r"?\u003f")
        return f" *   {kind} {at}: {name}, {tensor.dtype}, {shape_text(tensor.shape)}\n"

    ports = [line("input", *pair) for pair in enumerate(info.inputs)]
    ports += [line("output", *pair) for pair in enumerate(info.outputs)]
    summary = (
        f"/* Compiled by tvmprec for {info.target} in {info.precision}.\n{''.join(ports)} */\n"
    )
    return summary + runtime_file("interface.h", info.prefix)


def program_source(program: Program, memory: MemoryPlan, info: LibraryInfo) -> str:
    layers = {layer.name: at for at, layer in enumerate(info.layers)}
    calls: list[str] = []
    arguments: list[str] = []
    guards: list[str] = []
    for call in program.calls:
        tasks, layer = program.stages[call.stage].tasks, layers.get(call.layer or "", -1)
        places = f"{len(arguments)}, {len(guards)}, {len(call.guards)}"
        calls.append(f"{{call_{call.stage}, {tasks}, {places}, {layer}}}")
        guards += [f"{{{memory.offsets[flag]}u, {int(value)}}}" for flag, value in call.guards]
        arguments += [
            f"{{{memory.offsets[b]}u, {int(b.data is not None)}}}" for b in call.arguments
        ]
    pointers = dict.fromkeys(program.stages, 0) | {c.stage: len(c.arguments) for c in program.calls}
    peaks = [
        f"{{call_{peak.stage}, {program.stages[peak.stage].tasks}, {peak.operations}}}"
        if peak
        else "{0}"
        for peak in map(program.peaks.get, layers)
    ]
    own_bytes = max(stage.own_bytes for stage in program.stages.values()) + OVERREAD_BYTES
    tables = {
        "inputs": ("port", _ports(info.inputs, program.inputs, memory)),
        "outputs": ("port", _ports(info.outputs, program.outputs, memory)),
        "calls": ("call", calls),
        "arguments": ("argument", arguments),
        "guards": ("guard", guards),
        "peaks": ("peak", peaks),
        "features": ("name", list(map(_string, info.features))),
        "layers": ("name", list(map(_string, layers))),
    }
    return "\n".join(
        [
            '#include "program.h"',
            _embedded("rt_weights", WEIGHTS_FILE, ".rodata.weights"),
            _embedded("rt_info", INFO_FILE, INFO_SECTION),
            _embedded("rt_plan", PLAN_FILE, PLAN_SECTION, ""),
            *(_thunk(name, count) for name, count in pointers.items()),
            *(_table(name, kind, rows) for name, (kind, rows) in tables.items()),
            f"const size_t rt_arena_bytes = {memory.arena_bytes}u, rt_own_bytes = {own_bytes}u;\n",
        ]
    )


def _string(text: str) -> str:
    return '"' + "".join(chr(b) if b in _PLAIN else f"\\{b:03o}" for b in text.encode()) + '"'


def _embedded(symbol: str, file: str, section: str, flags: str = "a") -> str:
    """Without the flag "a", a section stays in the file and is never loaded."""
    lines = [
        f'.pushsection {section}, "{flags}"',
        f".globl {symbol}",
        f".hidden {symbol}",
        f".balign {ALIGNMENT}",
        f'{symbol}: .incbin "{file}"',
        ".byte 0",
        ".popsection",
    ]
    return f"__asm__({json.dumps(chr(10).join(lines))});"


def _thunk(name: str, pointers: int) -> str:
    passed = "".join(f"p[{at}], " for at in range(pointers))
    return (
        f"int32_t {name}({'void *, ' * pointers}int32_t *, int64_t, int64_t);\n"
        f"static void call_{name}(void *const *p, int32_t *own, int64_t begin, int64_t end) {{\n"
        f"  {name}({passed}own, begin, end);\n}}"
    )


def _ports(
    tensors: Iterable[TensorInfo], buffers: Iterable[Buffer], memory: MemoryPlan
) -> list[str]:
    return [
        f"{{{_string(t.name)}, (const int64_t[]){{{', '.join(map(str, t.shape or [0]))}}}, "
        f"{len(t.shape)}, {DTYPE_CODES[t.dtype]}, {memory.offsets[b]}u, {b.nbytes}u}}"
        for t, b in zip(tensors, buffers, strict=True)
    ]


def _table(name: str, kind: str, rows: Sequence[str]) -> str:
    body = "".join(f"  {row},\n" for row in rows) or "  0\n"  # C has no empty arrays.
    return f"const rt_{kind} rt_{name}[] = {{\n{body}}};\nconst int rt_{name}_length = {len(rows)};"
