"""How a probe, a library that shows its inner tensors while it runs, describes each of them."""

from dataclasses import dataclass

import numpy as np

from .tensor import Tensor

# A probe's last input: the address of the function that it calls with each tensor.
OBSERVER, ADDRESS = "tvmprec:observer", Tensor((1,), "uint64")


@dataclass(frozen=True)
class Observation:
    name: str
    dtype: str
    shape: list[int]  # in memory
    steps: list[tuple[str, list[int]]]  # "reshape" or "transpose", to reach the model's layout

    def restored(self, stored: np.ndarray) -> np.ndarray:
        """A view, unless a transposed tensor has to be reshaped."""
        for step, numbers in self.steps:
            stored = stored.reshape(numbers) if step == "reshape" else stored.transpose(numbers)
        return stored
