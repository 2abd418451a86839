"""Makes a TVM pass of a Python function, and lets a caller see the module after each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import tvm
import tvm_ffi
from tvm import relax

from ..support.errors import Error, InternalError, as_internal_error
from .graph import Graph

Watcher = Callable[[str, tvm.IRModule], None]  # is given a pass's name and its result

_watchers: ContextVar[tuple[Watcher, ...]] = ContextVar("watchers", default=())

# Otherwise a refusal inside a pass comes back out of TVM as a RuntimeError.
tvm_ffi.register_error("tvmprec.Error", Error)
tvm_ffi.register_error("tvmprec.InternalError", InternalError)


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


def module_pass(name: str, transform: Callable[[tvm.IRModule], tvm.IRModule]) -> tvm.transform.Pass:
    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        with as_internal_error(f"running the pass {name}"):
            module = transform(module)
        return show_to_watchers(name, module)

    return tvm.transform.module_pass(run, 0, name)


def function_pass(name: str, transform: Callable[[Graph], relax.Function]) -> tvm.transform.Pass:
    def each_function(module: tvm.IRModule) -> tvm.IRModule:
        module = module.clone()
        for variable, func in module.functions_items():
            if isinstance(func, relax.Function):
                module[variable] = transform(Graph(func))
        return module

    return module_pass(name, each_function)
