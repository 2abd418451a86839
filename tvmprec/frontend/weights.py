"""Reads weights. Those in external files are mapped, so they cost no memory until they are used."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from ..support.errors import Error, shape_text
from .downloads import FETCH_FROM_LFS, belongs_to, is_lfs_pointer
from .nesting import graphs_in

# How many elements share a byte, by the start of the type's name.
_PACKED = {"INT4": 2, "UINT4": 2, "FLOAT4": 2, "INT2": 4, "UINT2": 4}


def locate_external_data(model: onnx.ModelProto, path: Path) -> None:
    """Checks each external tensor of a model that was read from `path`, and notes where it is."""
    for tensor, is_attribute in _tensors(model):
        if not uses_external_data(tensor):
            continue
        entries = _entries(tensor)
        location = entries.get("location", "")
        try:
            file = (path.parent / location).resolve()
            if Path(location).is_absolute() or not belongs_to(path, path.parent / location):
                raise ValueError("it is outside the model's folder")
            if is_lfs_pointer(file):  # It is long enough to pass for a small tensor.
                raise Error(
                    f"The external weights of {str(path)!r} are missing: {location!r} is a Git LFS "
                    f"pointer. {FETCH_FROM_LFS}"
                )
            _span(tensor, file)
        except (OSError, ValueError, KeyError, RuntimeError) as cause:
            raise Error(
                f"Cannot read the external weights of {str(path)!r}: {tensor.name!r} is in "
                f"{location!r}, but {_reason(cause)}. Keep the file whole, in the model's folder."
            ) from None
        del tensor.external_data[:]
        for key, value in (entries | {"location": file.name, "basepath": str(file.parent)}).items():
            tensor.external_data.add(key=key, value=value)
        if is_attribute:  # ONNX's own code reads these.
            tensor.raw_data = bytes(stored_bytes(tensor))
            tensor.data_location = onnx.TensorProto.DEFAULT
            del tensor.external_data[:]


def external_files(path: Path) -> set[Path]:
    """Where the model in this file says that its weights are."""
    try:
        tensors = [tensor for tensor, _ in _tensors(onnx.load_model_from_string(path.read_bytes()))]
    except DecodeError:
        return set()
    locations = {_entries(x).get("location") for x in tensors if uses_external_data(x)}
    return {path.parent / name for name in locations if isinstance(name, str)}


def check_located(model: onnx.ModelProto) -> None:
    for tensor, _ in _tensors(model):
        if uses_external_data(tensor) and "basepath" not in _entries(tensor):
            raise Error(
                f"The weight {tensor.name!r} is in an external file. Pass the model's path instead."
            )


def stored_bytes(tensor: onnx.TensorProto) -> bytes | memoryview:
    if not uses_external_data(tensor):
        return tensor.raw_data or tensor.SerializeToString()
    entries = _entries(tensor)
    file = Path(entries["basepath"], Path(entries["location"]).name)
    try:
        offset, length = _span(tensor, file)
        return np.memmap(file, "uint8", "r", offset, length).data if length else b""
    except (OSError, ValueError) as cause:
        raise Error(
            f"Cannot read the weight {tensor.name!r} in {str(file)!r}: {_reason(cause)}. "
            "Keep the file whole while compiling."
        ) from None


def stored_size(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> int:
    is_external = isinstance(tensor, onnx.TensorProto) and uses_external_data(tensor)
    return _length(tensor) if is_external else int(tensor.ByteSize())


def read_weight(tensor: onnx.TensorProto | onnx.SparseTensorProto, most: int) -> np.ndarray:
    """`most` bounds the elements of a sparse one, which is made dense."""
    name = tensor.name if isinstance(tensor, onnx.TensorProto) else tensor.values.name
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"its shape is {shape_text(tensor.dims)}")
        if isinstance(tensor, onnx.SparseTensorProto):
            return _dense(tensor, most)
        if not uses_external_data(tensor):
            return numpy_helper.to_array(tensor)
        if _per_byte(tensor):
            raw = bytes(stored_bytes(tensor))
            return numpy_helper.to_array(
                onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw)
            )
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return np.frombuffer(stored_bytes(tensor), dtype).reshape(tuple(tensor.dims))
    except (ValueError, TypeError, KeyError, IndexError) as cause:
        raise Error(f"The weight {name!r} is damaged ({cause}). Export the model again.") from None


def _dense(sparse: onnx.SparseTensorProto, most: int) -> np.ndarray:
    if math.prod(sparse.dims) > most:
        raise ValueError(f"it is sparse and has over {most} elements")
    values, indices = read_weight(sparse.values, most), read_weight(sparse.indices, most)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
    dense.reshape(-1)[flat] = values
    return dense


def _tensors(model: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, bool]]:
    """Each with whether it is an attribute."""
    for graph in graphs_in(model):
        if isinstance(graph, onnx.GraphProto):
            yield from ((tensor, False) for tensor in graph.initializer)
            for sparse in graph.sparse_initializer:
                yield from ((sparse.values, False), (sparse.indices, False))
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            sparse = attribute.sparse_tensor
            for tensor in (attribute.t, *attribute.tensors, sparse.values, sparse.indices):
                yield tensor, True


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _per_byte(tensor: onnx.TensorProto) -> int:
    name = onnx.TensorProto.DataType.Name(tensor.data_type)
    return next((count for start, count in _PACKED.items() if name.startswith(start)), 0)


def _length(tensor: onnx.TensorProto) -> int:
    count = math.prod(tensor.dims)
    if per_byte := _per_byte(tensor):
        return -(-count // per_byte)
    return count * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _span(tensor: onnx.TensorProto, file: Path) -> tuple[int, int]:
    entries, length, size = _entries(tensor), _length(tensor), file.stat().st_size
    offset = int(entries.get("offset", 0))
    if not file.is_file():
        raise ValueError("it is not a plain file")
    if min(offset, *tensor.dims, length) < 0 or int(entries.get("length", length)) != length:
        raise ValueError(f"its offset or length does not fit the shape {shape_text(tensor.dims)}")
    if offset + length > size:
        raise ValueError(f"it has {size} bytes where {offset + length} are needed")
    return offset, length


def _reason(cause: Exception) -> str:
    if isinstance(cause, OSError):
        return f"it cannot be opened ({cause.strerror})"
    return "the type is unknown" if isinstance(cause, KeyError) else str(cause)
