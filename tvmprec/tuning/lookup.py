"""Chooses each template's knobs: from the user's logs, else the shipped ones, else the rule."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from ..schedules.space import Choice, Pick, Space, by_rule
from ..support.files import PathLike
from .machine import Machine
from .records import KEPT, SHIPPED, Record, log_files, read_logs


def knobs_of(record: Record, space: Space) -> dict[str, object]:
    """A knob that is newer than the record is off."""
    return {**dict.fromkeys(vars(space.default), False), **record.knobs}


def choice_of(record: Record, space: Space) -> Choice | None:
    """Only what the template itself offers is ever applied."""
    if record.template_version != space.version:
        return None
    knobs = knobs_of(record, space)
    return next((choice for choice in space.choices() if vars(choice) == knobs), None)


class Lookup:
    """A chooser. Shipped records hold only for the machine that they were measured on."""

    def __init__(self, logs: PathLike | None, target: str, machine: Machine) -> None:
        self._target, self._machine = target, machine
        self._kept: dict[str, list[tuple[Record, Path, bool]]] = defaultdict(list)
        self._picks: dict[str, tuple[Choice, str] | None] = {}
        self._has_warned = False
        self.records: list[Record] = []  # all of the user's for this target
        self._read(log_files(logs) if logs is not None else [], lambda _: True, False)
        shipped = [path for path in log_files(SHIPPED) if path.stem == target]
        self._read(shipped, lambda record: record.machine == machine, True)

    def _read(self, paths: Iterable[Path], holds: Callable[[Record], bool], is_ours: bool) -> None:
        for path, records in read_logs(paths).items():
            for record in filter(holds, records):
                if record.target != self._target:
                    continue
                self.records += [] if is_ours else [record]
                if record.kind == KEPT:
                    self._kept[record.workload].append((record, path, is_ours))

    def __call__(self, space: Space) -> Pick:
        if space.workload not in self._picks:
            self._picks[space.workload] = self._find(space)
        found = self._picks[space.workload]
        return Pick(space, *found) if found else by_rule(space)

    @property
    def is_used(self) -> bool:
        """Whether the user's logs have anything on a workload that was looked up."""
        return any(record.workload in self._picks for record in self.records)

    def _find(self, space: Space) -> tuple[Choice, str] | None:
        def rank(entry: tuple[Record, Path, bool]) -> tuple[float, ...]:
            record, _, is_ours = entry
            distance = abs(record.threads - self._machine.threads)
            return is_ours, record.device != self._machine.device, distance, -record.time

        for record, path, is_ours in sorted(self._kept.get(space.workload, ()), key=rank):
            if (choice := choice_of(record, space)) is not None:
                where = "shipped log" if is_ours else f"log {path.name}"
                return choice, f"{where} ({record.machine})"
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"Skipping outdated records, such as the one in {str(path)!r} for "
                    f"{space.workload}. Tune again.",
                    stacklevel=1,
                )
        return None
