"""What the converters of loops and sequences need from the scope that they are in."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
import onnx

from .emitter import SizedEmitter
from .values import Entry, ImportedTensor

Body = Callable[[Sequence[Entry]], list[Entry]]


class Inner(Protocol):
    serves: str

    @property
    def emitter(self) -> SizedEmitter: ...

    @property
    def reads_only_constants(self) -> bool: ...

    def apply(
        self,
        op_type: str,
        *operands: ImportedTensor | np.ndarray,
        outputs: int = 1,
        **attributes: object,
    ) -> list[ImportedTensor]: ...

    def body(self, proto: onnx.GraphProto, repeats: int) -> Body: ...

    def constant_outputs(self, proto: onnx.GraphProto, known: Sequence[bool]) -> list[bool]: ...

    def in_loop(self) -> "Inner": ...

    def tentatively(self) -> AbstractContextManager[None]: ...
