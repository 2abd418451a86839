"""How a probe, a library that shows its inner tensors while it runs, describes each of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .extents import Size, value_of
from .tensor import Tensor

# A probe's last input: the address of the function that it calls with each tensor.
OBSERVER, ADDRESS = "tvmprec:observer", Tensor((1,), "uint64")


@dataclass(frozen=True)
class Observation:
    name: str
    dtype: str
    shape: list[Size]  # in memory
    steps: list[tuple[str, list[Size]]]  # "reshape" or "transpose", to reach the model's layout

    def in_run(self, sizes: Sequence[int]) -> "Observation":
        """With the values that the symbols have now."""
        shape = [value_of(n, sizes) for n in self.shape]
        steps = [(step, [value_of(n, sizes) for n in numbers]) for step, numbers in self.steps]
        return Observation(self.name, self.dtype, shape, steps)

    def restored(self, stored: np.ndarray) -> np.ndarray:
        """A view, unless a transposed tensor has to be reshaped."""
        for step, numbers in self.steps:
            stored = stored.reshape(numbers) if step == "reshape" else stored.transpose(numbers)
        return stored
