"""What the tuner asks of a library, and what it answers: the other side of runtime/c/measure.c."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..runtime.info import LibraryInfo
from .machine import Machine, cpu_model

_HEAD = struct.Struct("<ii4096s4096s32768s")


@dataclass(frozen=True)
class Timings:
    machine: Machine
    layers: np.ndarray  # seconds, as [round, routine, layer]
    totals: np.ndarray  # [round, routine]
    outputs: list[list[np.ndarray]]  # of each routine


@dataclass(frozen=True)
class Failure:
    cause: str


@dataclass(frozen=True)
class Request:
    """Routines take turns until `rounds` are done, or `seconds` have passed."""

    info: LibraryInfo
    inputs: Mapping[int, Sequence[np.ndarray]]  # by routine
    threads: int
    rounds: int
    seconds: float

    def packed(self, limit: int) -> bytes:
        """After `limit` seconds it counts as hung."""
        numbers = [self.threads, self.rounds, int(self.seconds * 1e3), limit, self.reply_bytes]
        arrays = [np.array([*numbers, len(self.inputs), *self.inputs], "<i4")]
        for array in (array for inputs in self.inputs.values() for array in inputs):
            arrays += [np.array([array.nbytes, *array.shape], "<i8"), array]
        return b"".join(array.tobytes() for array in arrays)

    @property
    def reply_bytes(self) -> int:
        outputs = (x for at in self.inputs for x in self.info.variants[at].outputs)
        sizes = (np.dtype(x.dtype).itemsize * int(np.prod(x.shape)) for x in outputs)
        return _HEAD.size + 8 * int(np.prod(self._table)) + sum(sizes)

    @property
    def _table(self) -> tuple[int, int, int]:
        return self.rounds, len(self.inputs), len(self.info.layers) + 1

    def read(self, reply: bytes) -> Timings | Failure:
        threads, rounds, *texts = _HEAD.unpack_from(reply)
        error, device, cpuinfo = (x.partition(b"\0")[0].decode(errors="replace") for x in texts)
        if error:
            return Failure(error)
        offset = _HEAD.size

        def take(shape: tuple[int, ...], dtype: str) -> np.ndarray:
            nonlocal offset
            array = np.frombuffer(reply, dtype, int(np.prod(shape)), offset)
            offset += array.nbytes
            return array.reshape(shape)

        table = take(self._table, "float64")[:rounds]
        variants = [self.info.variants[at] for at in self.inputs]
        outputs = [[take(x.shape, x.dtype) for x in variant.outputs] for variant in variants]
        # The text may be cut short in the middle of a line.
        machine = Machine(device or cpu_model(cpuinfo.rpartition("\n")[0]), threads)
        return Timings(machine, table[..., :-1], table[..., -1], outputs)
