"""Compiles an ONNX model to one fast, standalone library, and runs such libraries."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import Error
from .runtime.loader import load

if TYPE_CHECKING:
    from .adaptation.adapter import adapt
    from .comparison import compare
    from .compiler import calibrate, compile
    from .images import Images
    from .inspection import inspect
    from .precision.options import Quantization
    from .precision.plan import Plan
    from .precision.statistics import Statistics
    from .timing import bench
    from .tuning.session import tune

__all__ = [
    "Error",
    "Images",
    "Plan",
    "Quantization",
    "Statistics",
    "adapt",
    "bench",
    "calibrate",
    "compare",
    "compile",
    "inspect",
    "load",
    "tune",
]

# Imported on first use, so that a device with only NumPy can load a library.
_MODULES = {
    "Images": ".images",
    "Plan": ".precision.plan",
    "Quantization": ".precision.options",
    "Statistics": ".precision.statistics",
    "adapt": ".adaptation.adapter",
    "bench": ".timing",
    "calibrate": ".compiler",
    "compare": ".comparison",
    "compile": ".compiler",
    "inspect": ".inspection",
    "tune": ".tuning.session",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
