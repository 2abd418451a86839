"""The options of `adapt`, checked before TVM is imported."""

import math
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..data.samples import Data, check_exists
from ..frontend.source import ModelSource, Shapes, check_source
from ..pipeline.inputs import check_output
from ..precision.plan import check_overrides, check_precision
from ..schedules.targets import find_target
from ..support.errors import Error
from ..support.files import PathLike
from ..support.suffixes import check_suffix


@dataclass(frozen=True)
class AdaptOptions:
    model: ModelSource
    output: PathLike
    data: Data
    steps: int | None
    batch: int | None
    lr: float
    momentum: float
    precision: str
    overrides: Mapping[str, str] | None
    shapes: Shapes | None
    target: str
    freeze_statistics: bool
    seed: int
    checkpoint: PathLike | None
    checkpoint_every: int

    def check(self) -> None:
        check_precision(self.precision, "The precision")
        for name, least in (("steps", 1), ("batch", 1), ("seed", 0), ("checkpoint_every", 1)):
            value = getattr(self, name)
            is_whole = isinstance(value, numbers.Integral) and int(value) >= least
            if not is_whole and not (value is None and name in ("steps", "batch")):
                raise Error(f"`{name}` is {value!r}. Give a whole number from {least} up.")
        if not isinstance(self.lr, numbers.Real) or not 0 <= self.lr < math.inf:
            raise Error(f"The learning rate is {self.lr!r}. Give a finite number from 0 up.")
        if not isinstance(self.momentum, numbers.Real) or not 0 <= self.momentum < 1:
            raise Error(f"The momentum is {self.momentum!r}. Give a number from 0 to below 1.")
        if self.steps is None and (self.checkpoint is not None or self.freeze_statistics):
            raise Error("A checkpoint and frozen statistics are for fine-tuning. Give the steps.")
        self._check_destination("output", self.output)
        if self.checkpoint is not None:
            self._check_destination("checkpoint", self.checkpoint, self.output)
        check_suffix(self.output, ".onnx")
        find_target(self.target)
        check_source(self.model)
        check_overrides(self.overrides)
        if "int4" in (self.precision, *(self.overrides or {}).values()):
            raise Error("`adapt` cannot train for int4. Adapt in fp32, and compile that in int4.")
        check_exists(self.data)

    def _check_destination(self, subject: str, path: object, *others: PathLike) -> None:
        if not isinstance(path, str | os.PathLike):
            raise Error(f"The {subject} is {path!r}. Give the path of a file.")
        check_output(path, self.model, self.data, *others)
        is_beside_samples = (
            isinstance(self.data, str | os.PathLike)
            and Path(self.data).resolve() == Path(path).parent.resolve()
        )
        if is_beside_samples and Path(path).suffix.lower() in (".npy", ".npz"):
            raise Error(
                f"The {subject} {os.fspath(path)!r} would be among the samples, and be read as "
                "one. Put it in another folder."
            )
