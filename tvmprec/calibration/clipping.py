"""How much of each int8 operand lies outside the range that calibration gave it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..precision.channels import planned_gains
from ..precision.layers import Layers
from ..precision.plan import Plan
from ..precision.ranges import STEPS
from ..precision.shared_ranges import SharedRanges

_NOTICEABLE = 0.02  # as a relative error of the operand
_MOST_OF_IT = 0.5


@dataclass
class _Tally:
    scale: float
    zero_point: int
    gains: np.ndarray | None
    values: int = 0
    clipped: int = 0
    # Sums of squares, in steps.
    lost: float = 0.0
    signal: float = 0.0

    def add(self, values: np.ndarray) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            steps = values * np.float32(1 / self.scale)
            steps *= 1 if self.gains is None else self.gains.astype("float32")
            flat, low, high = steps.ravel("K"), -self.zero_point, STEPS - self.zero_point
            outside = flat[(flat < low - 0.5) | (flat > high + 0.5)]
            self.values, self.clipped = self.values + flat.size, self.clipped + outside.size
            self.lost += float(np.square(outside - outside.clip(low, high)).sum())
            self.signal += float(np.square(flat, out=flat).sum())

    @property
    def blame(self) -> float:
        """Clipping's part in a reader's error. Rounding adds a twelfth a value, and weights too."""
        if self.lost < _NOTICEABLE**2 * self.signal or not self.lost:
            return 0.0
        return 1 / (1 + self.values / 6 / self.lost)


class Clipping:
    """Rows scaled at run time are never clipped, and a model's own rounding is in fp32 too."""

    def __init__(self, layers: Layers, plan: Plan) -> None:
        graph, ranges, gains = layers.graph, SharedRanges(layers, plan), planned_gains(layers, plan)
        self._operands: dict[str, list[str]] = {}
        self._tallies: dict[str, _Tally] = {}
        for name, layer in layers.items():
            entry = plan.layers.get(name)
            if entry is None or entry.precision != "int8" or entry.reads_float32:
                continue
            read = layer.operands if layer.product is None else graph.operands(layer.product)[:1]
            read = [x for x in read if graph.viewed(x) not in layers.grids]
            self._operands[name] = [x.name for x in read]
            for x in read:
                scale, zero_point = ranges.of(x if x in gains else graph.viewed(x))
                self._tallies[x.name] = _Tally(scale, zero_point, gains.get(x))

    def add(self, name: str, values: np.ndarray) -> None:
        """Of a tensor in fp32."""
        if name in self._tallies:
            self._tallies[name].add(values)

    def fractions(self) -> dict[str, float]:
        """By tensor, in the model's order."""
        return {name: x.clipped / x.values for name, x in self._tallies.items() if x.values}

    def operands(self, layer: str) -> list[str]:
        return self._operands.get(layer, [])

    def causes(self, shares: Mapping[str, float]) -> list[str]:
        """The tensors that clipping harms, if that accounts for most of the outputs' error."""
        explained = sum(
            share * max((self._tallies[x].blame for x in self.operands(layer)), default=0.0)
            for layer, share in shares.items()
        )
        harmed = [name for name, tally in self._tallies.items() if tally.blame > _MOST_OF_IT]
        return harmed if explained > _MOST_OF_IT else []
