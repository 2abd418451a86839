"""The program as C tables, and the library's header."""

import json
from collections.abc import Iterable, Sequence
from importlib import resources

from ..runtime.elf import CHECKSUM_SECTION, INFO_SECTION, PLAN_SECTION
from ..runtime.info import LibraryInfo, TensorInfo
from ..runtime.tensors import DTYPE_CODES
from ..support.errors import shape_text
from .memory import ALIGNMENT, MemoryPlan
from .program import Buffer, Program

WEIGHTS_FILE, INFO_FILE, PLAN_FILE = "weights.bin", "info.json", "plan.json.z"
CHECKSUM_FILE = "checksum.bin"
WEIGHTS_SECTION = ".weights"
_PLAIN = set(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_ ./:-")


def runtime_file(name: str, prefix: str) -> str:
    text = resources.files("tvmprec.runtime").joinpath("c", name).read_text()
    return text.replace("tvmprec_", f"{prefix}_")


def header(info: LibraryInfo) -> str:
    def line(kind: str, at: int, tensor: TensorInfo) -> str:
        # Neither the start or end of a comment nor a trigraph survives this.
        name = json.dumps(tensor.name).replace("*", r"\u002a").replace("??", r"?\u003f")
        return f" *   {kind} {at}: {name}, {tensor.dtype}, {shape_text(tensor.shape)}\n"

    ports = []
    for number, variant in enumerate(info.variants):
        ports += [f" * Variant {number}:\n"] * (len(info.variants) > 1)
        ports += [line("input", *pair) for pair in enumerate(variant.inputs)]
        ports += [line("output", *pair) for pair in enumerate(variant.outputs)]
    summary = (
        f"/* Compiled by tvmprec for {info.target} in {info.precision}.\n{''.join(ports)} */\n"
    )
    return summary + runtime_file("interface.h", info.prefix)


def program_source(program: Program, memory: MemoryPlan, info: LibraryInfo) -> str:
    layers = {layer.name: at for at, layer in enumerate(info.layers)}
    stages = {name: at for at, name in enumerate(program.stages)}
    routines: list[str] = []
    ports: list[str] = []
    calls: list[str] = []
    arguments: list[str] = []
    parameters: list[str] = []
    guards: list[str] = []
    for routine, variant in zip(program.routines, info.variants, strict=True):
        routines.append(
            c_struct(first_port=len(ports), first_call=len(calls), calls=len(routine.calls))
        )
        ports += _ports(variant.inputs, routine.inputs, memory, {})
        shapes = [
            TensorInfo("", "int64", (len(variant.outputs[at].shape),)) for at in routine.bounded
        ]
        links = {at: len(variant.outputs) + n - at for n, at in enumerate(routine.bounded)}
        ports += _ports([*variant.outputs, *shapes], routine.outputs, memory, links)
        for call in routine.calls:
            calls.append(
                c_struct(
                    stage=stages[call.stage],
                    first_argument=len(arguments),
                    first_parameter=len(parameters),
                    first_guard=len(guards),
                    guards=len(call.guards),
                    layer=layers.get(call.layer or "", -1),
                )
            )
            guards += [c_struct(offset=memory.offset(b), value=int(x)) for b, x in call.guards]
            arguments += [
                c_struct(offset=memory.offset(b), is_weight=int(b.data is not None))
                for b in call.arguments
            ]
            parameters += map(_parameter, call.parameters)
    peaks = [
        c_struct(stage=stages[peak.stage], operations=peak.operations)
        if peak
        else c_struct(operations=0)
        for peak in map(program.peaks.get, layers)
    ]
    tables = {
        "routines": ("routine", routines),
        "ports": ("port", ports),
        "calls": ("call", calls),
        "arguments": ("argument", arguments),
        "parameters": ("parameter", parameters),
        "guards": ("guard", guards),
        "peaks": ("peak", peaks),
        "features": ("name", list(map(c_string, info.features))),
        "layers": ("name", list(map(c_string, layers))),
    }
    return "\n".join(
        [
            '#include "program.h"',
            embedded("rt_weights", WEIGHTS_FILE, WEIGHTS_SECTION),
            embedded("rt_info", INFO_FILE, INFO_SECTION),
            embedded("rt_checksum", CHECKSUM_FILE, CHECKSUM_SECTION, "aR"),
            embedded("rt_plan", PLAN_FILE, PLAN_SECTION, ""),
            *(c_table(name, kind, rows) for name, (kind, rows) in tables.items()),
            f"const int rt_input_count = {len(info.inputs)};",
            f"const int rt_output_count = {len(info.outputs)};",
            f"const size_t rt_arena_bytes = {memory.arena_bytes}u;",
            f"const size_t rt_weight_bytes = {memory.constant_bytes}u;\n",
        ]
    )


def c_string(text: str) -> str:
    return '"' + "".join(chr(b) if b in _PLAIN else f"\\{b:03o}" for b in text.encode()) + '"'


def embedded(symbol: str, file: str, section: str, flags: str = "a") -> str:
    """Without the flag "a", a section is never loaded. "R" keeps one that nothing uses."""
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


def _ports(
    tensors: Iterable[TensorInfo],
    buffers: Iterable[Buffer],
    memory: MemoryPlan,
    links: dict[int, int],
) -> list[str]:
    return [
        c_struct(
            name=c_string(t.name),
            shape=f"(const int64_t[]){{{', '.join(map(str, t.shape or [0]))}}}",
            rank=len(t.shape),
            dtype=DTYPE_CODES[t.dtype],
            offset=memory.offset(b),
            bytes=b.nbytes,
            real_shape=links.get(at, 0),
        )
        for at, (t, b) in enumerate(zip(tensors, buffers, strict=True))
    ]


def _parameter(value: float | int) -> str:
    """Hexadecimal keeps every bit of a float."""
    return c_struct(real=f"{value.hex()}f") if isinstance(value, float) else c_struct(integer=value)


def c_struct(**fields: str | int) -> str:
    """A designated initializer. A string is C text."""
    return "{" + ", ".join(f".{name} = {value}" for name, value in fields.items()) + "}"


def c_table(name: str, kind: str, rows: Sequence[str]) -> str:
    body = "".join(f"  {row},\n" for row in rows) or "  0\n"  # C has no empty arrays.
    return f"const rt_{kind} rt_{name}[] = {{\n{body}}};\nconst int rt_{name}_length = {len(rows)};"
