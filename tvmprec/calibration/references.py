"""A few samples from all over a stream, with their outputs in fp32. It imports no TVM."""

from dataclasses import dataclass

from ..data.samples import Sample, byte_size, copied
from ..runtime.dims import MOST_VARIANTS

_MOST_BYTES = 1 << 27
# Its multiples fill the unit interval evenly, and fall in step with no period of the data.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Reference:
    sample: Sample
    outputs: Sample | None  # unless the sample never ran in fp32

    @property
    def nbytes(self) -> int:
        return byte_size(self.sample) + byte_size(self.outputs or {})


class References:
    """The first sample of each of the first shapes stays, however large it is."""

    def __init__(self, most: int) -> None:
        self._most, self._count = most, 0
        self._shapes: set[object] = set()
        self._kept: dict[int, tuple[float, Reference]] = {}  # by number; the lowest ranks stay
        self._worst_rank = 1.0  # From here up, samples were dropped.

    def offer(self, sample: Sample, outputs: Sample | None = None) -> None:
        number, shapes = self._count, tuple(x.shape for x in sample.values())
        is_first = shapes not in self._shapes and len(self._shapes) < MOST_VARIANTS
        rank = 0.0 if is_first else number * _GOLDEN_RATIO % 1
        self._count += 1
        self._shapes.update([shapes] * is_first)
        if rank >= self._worst_rank:
            return
        # A loader may fill the same arrays again.
        reference = Reference(copied(sample), outputs)
        self._kept[number] = rank, reference
        self._trim()

    def spread(self, most: int | None = None) -> list[Reference]:
        """In the order of the stream, and with every shape."""
        most = None if most is None else max(most, len(self._shapes))
        chosen = sorted(self._kept, key=lambda number: self._kept[number][0])[:most]
        return [self._kept[number][1] for number in sorted(chosen)]

    def _trim(self) -> None:
        kept = self._kept
        while len(kept) > self._most or sum(x.nbytes for _, x in kept.values()) > _MOST_BYTES:
            rank, number = max((rank, number) for number, (rank, _) in kept.items())
            if not rank:
                return
            self._worst_rank = rank
            del kept[number]
