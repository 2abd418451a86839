"""Places every buffer: constants in one blob, and the rest in one arena."""

from dataclasses import dataclass

from ..schedules.kernel import OVERREAD_BYTES
from .program import Buffer, Program

ALIGNMENT = 64


@dataclass(frozen=True)
class MemoryPlan:
    offsets: dict[Buffer, int]
    constants: list[Buffer]  # in the order of their first use, which prefetching relies on
    constant_bytes: int
    arena_bytes: int


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def plan_memory(program: Program) -> MemoryPlan:
    lives: dict[Buffer, list[int]] = {buffer: [0, 0] for buffer in program.inputs}
    for time, call in enumerate(program.calls):
        for buffer in (*call.arguments, *(flag for flag, _ in call.guards)):
            lives.setdefault(buffer, [time, time])[1] = time
    for buffer in program.outputs:
        # For the whole run, since a caller may pass the previous run's output as an input.
        lives[buffer] = [0, len(program.calls)]

    offsets, constant_bytes = {}, 0
    constants = [buffer for buffer in lives if buffer.data is not None]
    for buffer in constants:
        offsets[buffer] = constant_bytes
        constant_bytes += _aligned(buffer.nbytes)

    # Largest first, each in the lowest gap. Reusing low addresses keeps them in the cache.
    taken: list[list[tuple[int, int]]] = [[] for _ in range(len(program.calls) + 1)]
    arena_bytes = 0
    for buffer in sorted((b for b in lives if b.data is None), key=lambda b: -b.nbytes):
        first, last = lives[buffer]
        offset, size = 0, _aligned(buffer.nbytes)
        for start, stop in sorted({span for spans in taken[first : last + 1] for span in spans}):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        for spans in taken[first : last + 1]:
            spans.append((offset, offset + size))
        offsets[buffer], arena_bytes = offset, max(arena_bytes, offset + size)
    return MemoryPlan(
        offsets, constants, constant_bytes + OVERREAD_BYTES, arena_bytes + OVERREAD_BYTES
    )
