"""All that a run needs to go on, as an .npz of numbers and one JSON text."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ..precision.plan import Plan
from ..support.digests import same_model
from ..support.errors import Error, quoted
from ..support.files import DAMAGED_FILE, PathLike, replacing
from .worker import Arrays

FORMAT_VERSION = 1
_HEADER = "tvmprec_checkpoint"
_GROUPS = ("arrays", "velocities", "scales")


@dataclass
class State:
    arrays: Arrays  # float32 weights and batch-norm statistics
    plan: Plan | None = None
    velocities: Arrays = field(default_factory=dict)
    scales: Arrays = field(default_factory=dict)  # of int8 weights
    losses: list[float] = field(default_factory=list)  # one for each step so far
    loss_scale: float = 2.0**12  # where gradients pass through fp16

    def save(self, path: PathLike, run: Mapping[str, object]) -> None:
        """`run` holds all that the result depends on."""
        header = {
            "format_version": FORMAT_VERSION,
            "run": run,
            "plan": self.plan and self.plan.to_json(),
            "losses": self.losses,
            "loss_scale": self.loss_scale,
            **{group: list(getattr(self, group)) for group in _GROUPS},
        }
        arrays = {
            f"{group}{at}": array
            for group in _GROUPS
            for at, array in enumerate(getattr(self, group).values())
        }
        arrays[_HEADER] = np.frombuffer(json.dumps(header).encode(), "uint8")
        with replacing(path) as draft, draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)

    @staticmethod
    def load(path: PathLike, run: Mapping[str, object]) -> "State":
        subject = f"The checkpoint {os.fspath(path)!r}"
        try:
            with open(path, "rb") as file, np.load(file, allow_pickle=False) as stored:  # noqa: PTH123
                header = json.loads(stored[_HEADER].tobytes())
                if header["format_version"] > FORMAT_VERSION:
                    raise Error(f"{subject} is of a newer format. Upgrade tvmprec.")
                if changed := [name for name in run if _differs(name, header["run"], run)]:
                    raise Error(
                        f"{subject} is of a run that differs in {quoted(changed)}. Repeat that "
                        "run's options, or name another checkpoint."
                    )
                arrays, velocities, scales = (
                    {name: stored[f"{group}{at}"] for at, name in enumerate(header[group])}
                    for group in _GROUPS
                )
            plan = header["plan"] and Plan.from_json(header["plan"], subject)
            losses, loss_scale = list(map(float, header["losses"])), float(header["loss_scale"])
        except DAMAGED_FILE:
            raise Error(
                f"{os.fspath(path)!r} is damaged, or is no checkpoint. Remove it, or name another."
            ) from None
        return State(arrays, plan, velocities, scales, losses, loss_scale)


def _differs(name: str, stored: Mapping[str, object], run: Mapping[str, object]) -> bool:
    return not same_model(stored[name], run[name]) if name == "model" else stored[name] != run[name]
