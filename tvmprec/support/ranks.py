"""Work on several MPI ranks. The first one runs the command, and the others take its orders.

They therefore need neither its files nor TVM. A process on its own never imports MPI.
"""

import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, NoReturn, Self, TypeVar

import numpy as np

from .errors import Error, error_text

T = TypeVar("T")
A = TypeVar("A")
R = TypeVar("R")

# Where MPICH, Intel MPI, Slurm's PMI-2 and Open MPI say how many processes they started.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
# PMIx gives a process only its rank. Slurm sets these with or without MPI, so they count beside it.
_PMIX_RANK, _SLURM_SIZE_VARIABLES = "PMIX_RANK", ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
_SPIN_SECONDS, _LONGEST_NAP = 1e-3, 0.05
_FLUSH_SECONDS = 0.2  # mpiexec drops the output that it has not yet passed on when a job aborts.


class ReportedByFirstRank(Error):
    """On the other ranks: the first one has failed, and reports it."""


class Team:
    def __init__(self, world: Any = None) -> None:
        self._world = world
        self.rank, self.size, self.threads = 0, 1, 0
        if world is not None:
            self.rank, self.size = world.rank, world.size
            place = os.uname().nodename, os.sched_getaffinity(0)
            self.threads = max(1, len(place[1]) // world.allgather(place).count(place))

    def broadcast(self, array: np.ndarray) -> None:
        """Overwrites it with the first rank's."""
        if self._world is not None:
            _wait(self._world.Ibcast(array).Test)

    def sum(self, array: np.ndarray) -> np.ndarray:
        if self._world is None:
            return array
        total = np.empty_like(array)
        _wait(self._world.Iallreduce(array, total).Test)
        return total

    def send(self, message: object, rank: int) -> None:
        _wait(self._world.isend(message, rank).Test)

    def receive(self, rank: int) -> Any:
        _wait(lambda: self._world.iprobe(rank))
        return self._world.recv(source=rank)

    @contextmanager
    def ending_on_failure(self) -> Iterator[None]:
        """Surrounds work that other ranks wait for."""
        try:
            yield
        except BaseException as error:
            if self._world is None:
                raise
            self._abort(error)

    def _abort(self, error: BaseException) -> NoReturn:
        is_stopped = isinstance(error, KeyboardInterrupt | SystemExit)
        cause = (
            error if isinstance(error, Error) else "It was stopped." if is_stopped else repr(error)
        )
        print(f"tvmprec: Worker {self.rank} of {self.size} failed. {cause}", file=sys.stderr)
        sys.stderr.flush()
        time.sleep(_FLUSH_SECONDS)
        self._world.Abort(1)
        os._exit(1)


def _wait(is_done: Callable[[], bool]) -> None:
    """MPI's own waits spin, which starves the ranks that share a core and holds off signals."""
    start = time.monotonic()
    while not is_done():
        waited = time.monotonic() - start
        if waited < _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 16, _LONGEST_NAP))


_ALONE = Team()
_team: ContextVar[Team] = ContextVar("team", default=_ALONE)


def team() -> Team:
    """Outside `together`, this process alone."""
    return _team.get()


def together(work: Callable[[], T], command: object = None) -> T:
    """Every rank calls this. The first does the work, and all get its result or its failure.

    Ranks that differ in `command` are refused, since only the first one's would be done.
    """
    if team() is not _ALONE or not _has_peers():
        return work()
    joined = Team(_join())
    token = _team.set(joined)
    try:
        return _follow(joined, command) if joined.rank else _lead(joined, work, command)
    finally:
        _team.reset(token)


def _has_peers() -> bool:
    """An mpiexec inside a Slurm step knows better than the step."""
    sizes = [os.environ[name] for name in _SIZE_VARIABLES if name in os.environ]
    if not sizes and _PMIX_RANK in os.environ:
        sizes = [os.environ[name] for name in _SLURM_SIZE_VARIABLES if name in os.environ][:1]
    return any(size != "1" for size in sizes)


def _join() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as cause:
        raise Error(
            f"Several workers need MPI ({error_text(cause)}). Install tvmprec[mpi], or "
            "start one process."
        ) from None
    if MPI.COMM_WORLD.size == 1:
        raise Error(
            "The launcher started several workers, but MPI sees one. Use the mpiexec of the MPI "
            "that mpi4py loads, or the `srun --mpi=` that it was built for."
        )
    return MPI.COMM_WORLD.Dup()  # The caller may have messages of its own under way.


def _lead(joined: Team, work: Callable[[], T], command: object) -> T:
    outcome: T | ReportedByFirstRank
    with joined.ending_on_failure():
        differing = [rank for rank in range(1, joined.size) if joined.receive(rank) != command]
    try:
        if differing:
            raise Error(
                f"Workers 0 and {differing[0]} were given different commands, but the workers "
                "share one job. Give them all the same one, or run separate jobs without mpiexec."
            )
        outcome = result = work()
    except BaseException as error:
        outcome = ReportedByFirstRank(str(error) or "The first worker was stopped.")
        raise
    finally:
        with joined.ending_on_failure():
            for rank in range(1, joined.size):
                joined.send((None, None, outcome), rank)
    return result


def _follow(joined: Team, command: object) -> Any:
    members: dict[int, object] = {}
    with joined.ending_on_failure():
        joined.send(command, 0)
        while True:
            key, function, argument = joined.receive(0)
            if key is None:
                break
            joined.send(_obey(members, key, function, argument), 0)
    if isinstance(argument, ReportedByFirstRank):
        raise argument
    return argument


def _obey(members: dict[int, Any], key: int, function: Callable | None, argument: object) -> object:
    """The first order makes a worker, and one without a function drops it."""
    if function is None:
        del members[key]
    elif key in members:
        return function(members[key], argument)
    else:
        members[key] = function(argument)
    return None


class Workers(Generic[T]):
    """An object on each rank. Functions travel by name, and their arguments are pickled."""

    _keys = itertools.count()

    def __init__(self, make: Callable[[A], T], argument: A) -> None:
        self._team, self._key = team(), next(self._keys)
        self._members: dict[int, T] = {}
        self.size = self._team.size
        self._order(make, [argument] * self.size)

    def each(self, method: Callable[[T, A], R], arguments: Sequence[A]) -> list[R]:
        """The first ranks take an argument each, and work at the same time."""
        return self._order(method, arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._order(None, [None] * self.size)

    def _order(self, function: Callable | None, arguments: Sequence[object]) -> list[Any]:
        others = range(1, len(arguments))
        with self._team.ending_on_failure():
            for rank in others:
                self._team.send((self._key, function, arguments[rank]), rank)
            own = _obey(self._members, self._key, function, arguments[0])
            return [own, *map(self._team.receive, others)]
