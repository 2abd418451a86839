"""Compiles an ONNX model to one fast, standalone library, and runs such libraries."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import Error
from .runtime.loader import load

if TYPE_CHECKING:
    from .pipeline import compile

__all__ = ["Error", "compile", "load"]

# Imported on first use, so that a device with only NumPy can load a library.
_COMPILER = {"compile": ".pipeline"}


def __getattr__(name: str) -> Any:
    if name not in _COMPILER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_COMPILER[name], __name__), name)
