"""What a pass is, and how a caller sees the module after each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import tvm
from tvm import relax

from ..support.errors import as_internal_error
from .graph import Graph

Watcher = Callable[[str, tvm.IRModule], None]  # is given a pass's name and its result

_watchers: ContextVar[tuple[Watcher, ...]] = ContextVar("watchers", default=())


@contextmanager
def watching(watcher: Watcher | None) -> Iterator[None]:
    token = _watchers.set((*_watchers.get(), watcher) if watcher else _watchers.get())
    try:
        yield
    finally:
        _watchers.reset(token)


def show_to_watchers(name: str, module: tvm.IRModule) -> tvm.IRModule:
    for watcher in _watchers.get():
        watcher(name, module)
    return module


@dataclass(frozen=True)
class Pass:
    """It is no TVM pass, because an error that passes through TVM loses its cause."""

    name: str
    transform: Callable[[tvm.IRModule], tvm.IRModule]

    def __call__(self, module: tvm.IRModule) -> tvm.IRModule:
        with as_internal_error(f"running the pass {self.name}"):
            module = self.transform(module)
        return show_to_watchers(self.name, module)


def function_pass(name: str, transform: Callable[[Graph], relax.Function]) -> Pass:
    def each_function(module: tvm.IRModule) -> tvm.IRModule:
        module = module.clone()
        for variable, func in module.functions_items():
            if isinstance(func, relax.Function):
                module[variable] = transform(Graph(func))
        return module

    return Pass(name, each_function)
