"""Shows long steps on a terminal, and nothing anywhere else."""

import sys
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeVar

from .interrupts import keeping_interrupts

if TYPE_CHECKING:
    import rich.progress

T = TypeVar("T")


class Progress:
    def __init__(self, bars: "rich.progress.Progress | None" = None) -> None:
        self._bars = bars

    @contextmanager
    def step(
        self, description: str, total: int | None = None
    ) -> Iterator["rich.progress.TaskID | None"]:
        if self._bars is None:
            yield None
            return
        task = self._bars.add_task(description, total=total, done="")
        try:
            yield task
        finally:
            self._bars.remove_task(task)

    def track(self, items: Iterable[T], description: str) -> Iterator[T]:
        with self.step(description, len(items) if isinstance(items, Sized) else None) as task:
            for done, item in enumerate(items, 1):
                yield item
                self.update(task, done, str(done))

    def update(self, task: Any, completed: float, text: str) -> None:
        """`task` is what `step` gave."""
        if self._bars is not None:
            self._bars.update(task, completed=completed, done=text)


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Surrounds every long piece of work, which is what users interrupt."""
    with keeping_interrupts(), _progress() as progress:
        yield progress


@contextmanager
def _progress() -> Iterator[Progress]:
    # A device that only runs libraries may lack rich.
    if sys.stderr is None or not sys.stderr.isatty() or not find_spec("rich"):
        yield Progress()
        return
    from rich import console, progress

    columns = (
        "{task.description}",
        progress.BarColumn(),
        "{task.fields[done]}",
        progress.TimeElapsedColumn(),
    )
    terminal = console.Console(stderr=True)
    with progress.Progress(
        *columns, console=terminal, transient=True, redirect_stdout=False
    ) as bars:
        yield Progress(bars)
