"""Makes a routine call the host with some of its buffers, before their memory is used again."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..export.program import Buffer, Guard, Routine
from ..ir.algorithm import Algorithm
from ..ir.observation import ADDRESS
from .assembler import Assembler
from .launch import launch


def call_host(
    assembler: Assembler, routine: Routine, shown: Sequence[tuple[Buffer, tuple[Guard, ...]]]
) -> list[int]:
    """The routine, which must be the latest, gains the address of the host's function as an input.

    Each call follows the buffer's last use. Gives the buffers' positions in the order of the calls.
    """
    last_use = {x: at for at, call in enumerate(routine.calls) for x in call.arguments}
    for start, end in routine.loops():  # What a loop reads is shown once, after it.
        last_use = {x: end if start <= at <= end else at for x, at in last_use.items()}
    due = defaultdict(list)
    for position, (buffer, _) in enumerate(shown):
        due[last_use.get(buffer, -1)].append(position)
    # The kernel passes on only its source's address, so one serves all tensors.
    spec = Algorithm("call_back", (ADDRESS, ADDRESS), ADDRESS, ())
    assembler.add(launch(assembler.backend.sequential, (spec,), [], ADDRESS), {})
    *working, pattern = routine.calls
    routine.inputs.append(address := Buffer(ADDRESS.nbytes))
    routine.calls, order = [], list[int]()
    for at in range(-1, len(working)):
        routine.calls += working[at : at + 1] if at >= 0 else []
        for position in due[at]:
            # Its turn, in place of a result, tells the host which calls a branch has skipped.
            (buffer, guards), turn = shown[position], assembler.constant(np.array(len(order)))
            routine.calls.append(replace(pattern, arguments=(buffer, address, turn), guards=guards))
            order.append(position)
    return order
