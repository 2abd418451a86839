"""How a caller names a model and its shapes. It imports no TVM."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from ..support.errors import Error

ModelSource = str | os.PathLike[str] | onnx.ModelProto
Shapes = Mapping[str, Sequence[int]]


def check_source(source: ModelSource) -> None:
    if isinstance(source, onnx.ModelProto):
        return
    if not isinstance(source, str | os.PathLike):
        raise Error(f"The model must be a path or an onnx.ModelProto, not {type(source).__name__}.")
    try:
        if not Path(source).is_fifo():  # Closing a pipe would end its writer.
            Path(source).open("rb").close()
    except OSError as error:
        raise unreadable_model(Path(source), error) from None


def unreadable_model(path: Path, error: OSError) -> Error:
    return Error(f"Cannot read the model {str(path)!r}: {error.strerror}. Check the path.")
