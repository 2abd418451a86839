"""A digest of what determines a kernel, which is the same in every process.

`==` and `hash` cannot serve. They change between processes, skip some fields, and take 0.0 for
-0.0 and 1 for True. Here each type is written out in full, and any other type has no fingerprint.
"""

import dataclasses
import hashlib
import json
import struct
from collections.abc import Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from ..schedules.cpu.instructions import Dot, VectorUnit

_PACKAGE = __name__.partition(".")[0]


class _Unknown(Exception):
    """The value may shape a kernel in a way that cannot be told from here."""


class Fingerprints:
    """Our own functions and classes go by name, so a digest holds for one version of our code.

    `named` gives objects that the caller accounts for in some other way.
    """

    def __init__(self, named: Mapping[str, object]) -> None:
        # By id, with the object so that the id stays its own.
        self._known: dict[int, tuple[object, str]] = {id(x): (x, k) for k, x in named.items()}

    def of(self, value: object) -> str | None:
        try:
            return _digest(self._plain(value))
        except (_Unknown, RecursionError, ValueError):  # The last two come from closures.
            return None

    def _plain(self, value: Any) -> object:
        """As JSON. Types must match exactly, since a subclass can behave otherwise."""
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if id(value) in self._known:
            return ["known", self._known[id(value)][1]]
        if kind in (VectorUnit, Dot, FunctionType):  # These are large, and in most keys.
            self._known[id(value)] = value, _digest(self._parts(value))
            return self._plain(value)
        return self._parts(value)

    def _parts(self, value: Any) -> list[object]:
        kind = type(value)
        if kind is float:
            return ["float", struct.pack("<d", value).hex()]
        if kind is bytes:
            return ["bytes", value.hex()]
        if isinstance(value, np.number | np.bool_):
            return ["numpy", value.dtype.str, value.tobytes().hex()]
        if kind in (tuple, list):
            return [kind.__name__, *map(self._plain, value)]
        if value is Ellipsis:  # This and slices are among the constants of a function's code.
            return ["ellipsis"]
        if kind is slice:
            return ["slice", self._plain((value.start, value.stop, value.step))]
        if kind is dict:
            return ["dict", *map(self._plain, value.items())]
        if kind is frozenset:
            return ["frozenset", *sorted(map(self._plain, value), key=json.dumps)]
        if kind is tvm_ffi.StructuralKey:
            return ["TVM", tvm.ir.save_json(value.key)]
        if kind is MethodType:
            return ["method", self._plain(value.__func__), self._plain(value.__self__)]
        if kind is FunctionType and _is_ours(value.__globals__.get("__name__", "")):
            held = [cell.cell_contents for cell in value.__closure__ or ()]
            parts = value.__code__, value.__defaults__, value.__kwdefaults__, held
            return ["function", value.__globals__["__name__"], self._plain(parts)]
        if kind is CodeType:  # A name alone would not tell two lambdas apart.
            parts = value.co_firstlineno, value.co_code, value.co_names, value.co_consts
            return ["code", value.co_qualname, self._plain(parts)]
        if dataclasses.is_dataclass(kind) and _is_ours(kind.__module__):
            fields = [getattr(value, field.name) for field in dataclasses.fields(kind)]
            return [f"{kind.__module__}.{kind.__qualname__}", *map(self._plain, fields)]
        raise _Unknown(kind)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == _PACKAGE


def _digest(plain: object) -> str:
    return hashlib.sha256(json.dumps(plain).encode()).hexdigest()
