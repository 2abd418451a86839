"""Places every buffer: constants in one blob, and the rest in one arena."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..schedules.kernel import OVERREAD_BYTES
from .program import Buffer, Program, Routine

ALIGNMENT = 64


@dataclass(frozen=True)
class MemoryPlan:
    offsets: dict[Buffer, int]  # of blocks and constants
    constants: list[Buffer]  # in the order of their first use, which prefetching relies on
    constant_bytes: int
    arena_bytes: int

    def offset(self, buffer: Buffer) -> int:
        block, inner = buffer.place()
        return self.offsets[block] + inner


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def plan_memory(program: Program) -> MemoryPlan:
    used = (b for r in program.routines for call in r.calls for b in call.arguments)
    constants = [buffer for buffer in dict.fromkeys(used) if buffer.data is not None]
    offsets: dict[Buffer, int] = {}
    constant_bytes = _line_up(constants, offsets)
    # Outputs share memory with nothing else, since a caller may pass one as the next run's input.
    reserved = max(
        _line_up(dict.fromkeys(output.place()[0] for output in routine.outputs), offsets)
        for routine in program.routines
    )
    arena_bytes = max(_reuse(routine, reserved, offsets) for routine in program.routines)
    return MemoryPlan(
        offsets, constants, constant_bytes + OVERREAD_BYTES, arena_bytes + OVERREAD_BYTES
    )


def _line_up(buffers: Iterable[Buffer], offsets: dict[Buffer, int]) -> int:
    end = 0
    for buffer in buffers:
        offsets[buffer] = end
        end += _aligned(buffer.nbytes)
    return end


def _reuse(routine: Routine, floor: int, offsets: dict[Buffer, int]) -> int:
    """Places the routine's other blocks, and gives where the last one ends."""
    lives: dict[Buffer, list[int]] = {buffer: [0, 0] for buffer in routine.inputs}
    for time, call in enumerate(routine.calls):
        for buffer in (*call.arguments, *(flag for flag, _ in call.guards)):
            lives.setdefault(buffer.place()[0], [time, time])[1] = time

    # Largest first, each in the lowest gap. Reusing low addresses keeps them in the cache.
    blocks = sorted((b for b in lives if b not in offsets), key=lambda b: -b.nbytes)
    firsts, lasts = np.array([lives[block] for block in blocks], "int64").reshape(-1, 2).T
    starts, stops = np.zeros((2, len(blocks)), "int64")
    for at, block in enumerate(blocks):
        rivals = np.flatnonzero((firsts[:at] <= lasts[at]) & (lasts[:at] >= firsts[at]))
        rivals, size = rivals[np.argsort(starts[rivals])], _aligned(block.nbytes)
        free = np.maximum.accumulate(np.append(floor, stops[rivals]))
        fits = np.append(free[:-1] + size <= starts[rivals], True)
        offsets[block] = int(free[fits.argmax()])
        starts[at], stops[at] = offsets[block], offsets[block] + size
    return int(stops.max(initial=floor))
