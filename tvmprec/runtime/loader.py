"""Runs a compiled library from Python, with ctypes and NumPy alone."""

import ctypes
import operator
import os
import re
import struct
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..support.errors import Error
from .dynamic import close_library, open_library
from .elf import INFO_SECTION, is_elf, read_section
from .tensors import DTYPE_CODES, DTYPES, as_input, check_names

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from .info import Layer, LibraryInfo, TensorInfo, Variant

_MOST_THREADS = 1024
_MOST_AXES = 64  # in NumPy
_models: "weakref.WeakSet[Model]" = weakref.WeakSet()


def _unlock_models() -> None:
    """A thread that was running a model does not exist in a forked child."""
    for model in _models:
        model._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_models)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_int32),
    )


_HANDLE, _INT = ctypes.c_void_p, ctypes.c_int
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "create": (_HANDLE, _INT),
    "run": (_INT, _HANDLE, ctypes.POINTER(_Tensor), _INT, ctypes.POINTER(_Tensor), _INT),
    "destroy": (None, _HANDLE),
    "info": (ctypes.c_char_p,),
    "input": (ctypes.c_char_p, _INT, ctypes.POINTER(_Tensor)),
    "output": (ctypes.c_char_p, _INT, ctypes.POINTER(_Tensor)),
    "last_error": (ctypes.c_char_p,),
    "layer_peak": (ctypes.c_double, _HANDLE, _INT),
    "layer_seconds": (ctypes.c_double, _HANDLE, _INT),
}


_HEAD = rb'{"format_version": [12], "target": "([\w-]+)", [^{]*"prefix": "(\w+)"'


def _target_and_prefix(path: str | os.PathLike[str]) -> tuple[str, str]:
    """Importing what parses the whole description would be a fifth of a small model's start-up."""
    if is_elf(path):
        with (
            suppress(OSError, LookupError, ValueError, struct.error),
            Path(path).open("rb") as file,
        ):
            if head := re.match(_HEAD, read_section(file, INFO_SECTION)):
                return head[1].decode(), head[2].decode()
    from .info import read_info

    info = read_info(path)
    return info.target, info.prefix


def check_threads(threads: int) -> None:
    if not hasattr(threads, "__index__") or not 0 <= threads <= _MOST_THREADS:
        raise Error(
            f"Cannot use {threads!r} threads. Ask for 1 to {_MOST_THREADS}, or 0 for all cores."
        )


class Model:
    """A loaded library. Threads may share it, and then take turns."""

    def __init__(self, path: str | os.PathLike[str], threads: int = 0) -> None:
        check_threads(threads)
        target, prefix = _target_and_prefix(path)
        library = open_library(Path(path), target)
        self._calls = {name: library[f"{prefix}_{name}"] for name in _SIGNATURES}
        for name, (result, *parameters) in _SIGNATURES.items():
            self._calls[name].restype, self._calls[name].argtypes = result, parameters
        # Older libraries lack this call, and have no random operators either.
        self._seed = getattr(library, f"{prefix}_seed", None)
        # The file may have been compiled anew since it was read.
        self._json, self._name = self._calls["info"](), repr(os.fspath(path))
        self._inputs: list[Any]
        self._outputs: list[Any]
        # C's names end at a NUL, which ONNX allows in them.
        self._inputs, self._outputs = (
            (self.inputs, self.outputs)
            if b"\\u0000" in self._json
            else (self._ports("input"), self._ports("output"))
        )
        # Made once: a run evicts the interpreter from the cache, so each step in Python shows.
        self._names = {tensor.name for tensor in self._inputs}
        self._given, self._results = ((_Tensor * len(x))() for x in (self._inputs, self._outputs))
        self._slots = [(slot, (ctypes.c_int64 * _MOST_AXES)()) for slot in self._given]
        for (slot, shape), tensor in zip(self._slots, self._inputs, strict=True):
            slot.shape, slot.dtype = shape, DTYPE_CODES[tensor.dtype]
        handle, destroy = self._calls["create"](operator.index(threads)), self._calls["destroy"]

        def release() -> None:
            destroy(handle)
            close_library(library)

        self._handle, self._lock = handle, threading.Lock()
        self._release = weakref.finalize(self, release)
        self._release.atexit = False  # A daemon thread may still be running it.
        _models.add(self)
        if not handle:
            raise Error(f"Cannot run {os.fspath(path)!r}. {self._last_error()}")

    @cached_property
    def _info(self) -> "LibraryInfo":
        from .info import LibraryInfo

        return LibraryInfo.from_json(self._json, self._name)

    @property
    def inputs(self) -> list["TensorInfo"]:
        return self._info.inputs

    @property
    def outputs(self) -> list["TensorInfo"]:
        return self._info.outputs

    @property
    def variants(self) -> list["Variant"]:
        return self._info.variants

    @cached_property
    def layers(self) -> list["Layer"]:
        return self._info.layers

    def _ports(self, side: str) -> list[Any]:
        ports: list[Any] = []
        tensor = _Tensor()
        while (name := self._calls[side](len(ports), tensor)) is not None:
            ports.append(SimpleNamespace(name=name.decode(), dtype=DTYPES[tensor.dtype]))
        return ports

    def run(self, inputs: Mapping[str, "ArrayLike"]) -> dict[str, np.ndarray]:
        """Returns new arrays, in the graph's order. The GIL is released meanwhile."""
        if not isinstance(inputs, Mapping):
            raise Error(f"`run` takes {{input name: array}}, not {type(inputs).__name__}.")
        if inputs.keys() != self._names:
            check_names(inputs, self._inputs, "The data")
        arrays = [as_input(inputs[tensor.name], tensor) for tensor in self._inputs]
        given, results, outputs = self._given, self._results, {}
        with self._lock:
            for (slot, shape), array in zip(self._slots, arrays, strict=True):
                slot.data, slot.rank = array.ctypes.data, array.ndim
                shape[: array.ndim] = list(array.shape)
            status = self._calls["run"](
                self._open_handle(), given, len(given), results, len(results)
            )
            if status:
                raise Error(self._last_error())
            for tensor, result in zip(self._outputs, results, strict=True):
                outputs[tensor.name] = array = np.empty(result.shape[: result.rank], tensor.dtype)
                ctypes.memmove(array.ctypes.data, result.data, array.nbytes)
        return outputs

    def seed(self, seed: int) -> None:
        """Restarts the generator of the model's random operators. A new handle has the seed 0."""
        if not hasattr(seed, "__index__") or not 0 <= seed < 2**64:
            raise Error(f"The seed is {seed!r}. Give a whole number from 0 to 2**64 - 1.")
        with self._lock:
            handle = self._open_handle()
            if self._seed is not None:
                self._seed(_HANDLE(handle), ctypes.c_uint64(operator.index(seed)))

    def layer_seconds(self) -> list[float]:
        """What each of `layers` took in the latest run."""
        with self._lock:
            handle = self._open_handle()
            return [self._calls["layer_seconds"](handle, at) for at in range(len(self.layers))]

    def layer_peaks(self) -> list[float]:
        """The operations a second that each layer's instruction reaches from L1, or 0."""
        with self._lock:
            handle = self._open_handle()
            return [self._calls["layer_peak"](handle, at) for at in range(len(self.layers))]

    def close(self) -> None:
        """Frees the threads and the memory now, rather than with this object."""
        with self._lock:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_handle(self) -> int:
        if not self._release.alive:
            raise Error("The model is closed. Load it again.")
        return int(self._handle)

    def _last_error(self) -> str:
        return str(self._calls["last_error"]().decode(errors="replace"))


def load(path: str | os.PathLike[str], threads: int = 0) -> Model:
    """With 0 threads, it uses the cores that this process may use."""
    return Model(path, threads)
