"""Streams samples from every form that data comes in. Nothing is unpickled."""

import errno
import itertools
import math
import os
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

from ..runtime.info import TensorInfo
from ..runtime.tensors import as_input, check_names
from ..support.errors import Error, quoted, shape_text
from ..support.files import DAMAGED_FILE
from .folders import array_files, entries, photos_in, warn_of_skipped
from .images import Images, image_samples
from .sequences import Step, as_steps

Sample = dict[str, np.ndarray]
_Feed = Mapping[str, ArrayLike]
Data = str | os.PathLike[str] | Images | _Feed | Iterable[_Feed | Sequence[_Feed]]

LABEL = "label"


def samples(
    data: Data, inputs: Sequence[TensorInfo], *others: Sequence[TensorInfo]
) -> Iterator[Sample]:
    """Each sample has exactly the inputs' names and types, and the shapes of one of the sets."""
    is_empty = True

    def of(part: Data) -> Iterator[Sample]:
        for subject, arrays in _sources(part, inputs):
            yield from _cut(subject, arrays, _best_fit(subject, arrays, [inputs, *others]))

    for sample in _in_sequences(data, of):
        is_empty = False
        yield sample
    if is_empty:
        path = data.folder if isinstance(data, Images) else data
        where = f" in {os.fspath(path)!r}" if isinstance(path, str | os.PathLike) else ""
        raise Error(f"There are no samples{where}. Give at least one.")


def _in_sequences(data: Data, of: Callable[[Data], Iterator[Sample]]) -> Iterator[Sample]:
    """A list among the samples is one sequence of runs."""
    if isinstance(data, str | os.PathLike | Images | Mapping | np.ndarray) or not isinstance(
        data, Iterable
    ):
        yield from of(data)
        return
    for is_nested, items in itertools.groupby(data, _is_sequence):
        for part in items if is_nested else [items]:
            yield from as_steps(of(part)) if is_nested else of(part)


def _is_sequence(item: object) -> bool:
    return isinstance(item, list | tuple) and any(isinstance(x, Mapping) for x in item[:1])


def check_exists(data: Data) -> None:
    """Refuses a wrong path before there is a model to read the samples for."""
    path = data.folder if isinstance(data, Images) else data
    if isinstance(path, str | os.PathLike) and not os.access(path, os.F_OK):
        next(samples(data, []))  # It says what is wrong.


def data_files(data: object) -> list[Path]:
    """The files that `samples` would read. What is wrong with them is found when it does."""
    with suppress(OSError):
        if isinstance(data, Images):
            return photos_in(Path(data.folder))
        if isinstance(data, str | os.PathLike) and os.fspath(data):
            return array_files(Path(data)) or photos_in(Path(data))
    return []


def array_shapes(data: Data, names: Sequence[str]) -> Iterator[dict[str, tuple[int, ...]]]:
    """Of each file or dictionary, without reading the files' contents. Images give nothing."""
    if isinstance(data, str | os.PathLike):
        try:
            files = array_files(Path(data)) if os.fspath(data) else []
        except OSError as error:
            raise _unreadable(repr(os.fspath(data)), error) from None
        for path in files:
            with ExitStack() as stack:
                yield {
                    k: array.shape for k, array in _open_arrays(path, list(names), stack).items()
                }
        return
    for subject, item in _dictionaries(data):
        try:
            yield {name: np.shape(item[name]) for name in names if name in item}
        except ValueError as error:
            raise Error(f"{subject} does not hold arrays: {error}") from None


def started(stream: Iterator[Sample]) -> Iterator[Sample]:
    """Reads the first sample now, so that bad data is refused before anything is built."""
    return itertools.chain([next(stream)], stream)


def copied(sample: Sample) -> Sample:
    """For a sample that is kept: a loader may fill the same arrays again."""
    arrays = {name: array.copy() for name, array in sample.items()}
    return sample.with_arrays(arrays) if isinstance(sample, Step) else arrays


def byte_size(sample: Sample) -> int:
    return sum(array.nbytes for array in sample.values())


class _ArrayStream:
    """An array in a file, read a few rows at a time."""

    def __init__(self, file: IO[bytes], size: int | None) -> None:
        """`size` is in bytes. That of a pipe is unknown."""
        major, _ = np.lib.format.read_magic(file)
        read_header = (
            np.lib.format.read_array_header_1_0
            if major == 1
            else np.lib.format.read_array_header_2_0
        )
        self.shape, is_fortran, self._dtype = read_header(file)
        self._file = file
        if self._dtype.hasobject:
            raise OSError(errno.EINVAL, "it holds Python objects, not numbers")
        if min(self.shape, default=0) < 0:
            raise ValueError
        # An .npy has no checksum, so only this notices a changed shape or type.
        if size is not None:
            extra = size - file.tell() - math.prod(self.shape) * self._dtype.itemsize
            if extra < 0:
                raise EOFError
            if extra > 0:
                raise OSError(errno.EINVAL, f"it has {extra} bytes more than its header describes")
        self._whole = self._read(self.shape[::-1]).T if is_fortran or not self.shape else None

    def __getitem__(self, rows: slice) -> np.ndarray:
        """Rows must be asked for in order."""
        if self._whole is not None:
            return self._whole[rows] if self.shape else self._whole
        return self._read((len(range(self.shape[0])[rows]), *self.shape[1:]))

    def _read(self, shape: tuple[int, ...]) -> np.ndarray:
        data = self._file.read(math.prod(shape) * self._dtype.itemsize)
        return np.frombuffer(data, self._dtype).reshape(shape)


_Arrays = Mapping[str, np.ndarray | _ArrayStream]


def _sources(data: Data, inputs: Sequence[TensorInfo]) -> Iterator[tuple[str, _Arrays]]:
    if isinstance(data, Images):
        data = image_samples(data, inputs)
    if isinstance(data, str | os.PathLike):
        if not os.fspath(data):  # As from an unset shell variable. It would mean this folder.
            raise Error("The path of the data is empty. Name a file or a folder.")
        try:
            files = array_files(Path(data))
            are_photos = not files and photos_in(Path(data))
        except OSError as error:
            raise _unreadable(repr(os.fspath(data)), error) from None
        if are_photos:
            warnings.warn(
                f"Reading the images in {os.fspath(data)!r} as RGB from 0 to 1. If the model wants "
                "them otherwise, say so with tvmprec.Images, or --mean, --std and --scale.",
                stacklevel=1,
            )
            yield from _sources(Images(data), inputs)
        elif Path(data).is_dir():
            others = set(entries(Path(data))) - set(files)
            warn_of_skipped(Path(data), sorted(others), "its own .npy and .npz files")
        for path in files:
            with ExitStack() as stack:
                yield repr(str(path)), _open_arrays(path, [x.name for x in inputs], stack)
        return
    by_name = {tensor.name: tensor for tensor in inputs}
    for subject, item in _dictionaries(data):
        yield (
            subject,
            {
                k: _typed(subject, item[k], by_name[k]) if k in by_name else np.empty(0)
                for k in item
            },
        )


def _dictionaries(data: object) -> Iterator[tuple[str, Mapping[str, ArrayLike]]]:
    is_one = isinstance(data, Mapping | np.ndarray)
    for number, item in enumerate(data if isinstance(data, Iterable) and not is_one else [data]):
        if _is_sequence(item):
            yield from _dictionaries(item)
            continue
        if not isinstance(item, Mapping):
            raise Error(
                f"Sample {number} must be {{input name: array}}, not {type(item).__name__}."
            )
        yield f"Sample {number}", item


def _typed(subject: str, value: ArrayLike, tensor: TensorInfo) -> np.ndarray:
    try:
        return as_input(value, tensor)
    except Error as error:
        raise Error(f"{subject}: {error}") from None


def _open_arrays(path: Path, names: list[str], stack: ExitStack) -> _Arrays:
    try:
        file = stack.enter_context(path.open("rb"))
        if file.peek(2).startswith(b"PK"):
            archive = stack.enter_context(zipfile.ZipFile(file))
            files = {
                n.removesuffix(".npy"): n
                for n in archive.namelist()
                if n.removesuffix(".npy") != LABEL or LABEL in names
            }
            arrays = {
                k: _ArrayStream(stack.enter_context(archive.open(n)), archive.getinfo(n).file_size)
                for k, n in files.items()
            }
        else:
            arrays = {"arr_0": _ArrayStream(file, path.stat().st_size if path.is_file() else None)}
    except DAMAGED_FILE as error:
        raise _unreadable(repr(str(path)), error) from None
    if list(arrays) != ["arr_0"] or names == ["arr_0"]:  # What NumPy calls an unnamed array.
        return arrays
    if len(names) != 1:
        raise Error(
            f"{str(path)!r} has one unnamed array. Save an .npz with the arrays {quoted(names)}."
        )
    return {names[0]: arrays["arr_0"]}


def _unreadable(subject: str, error: Exception) -> Error:
    cause = getattr(error, "strerror", None) or "it is truncated or damaged, or holds no arrays"
    return Error(
        f"Cannot read {subject}: {cause}. Give a whole .npz or .npy file, or a folder of "
        "them or of images."
    )


def _best_fit(
    subject: str, arrays: _Arrays, variants: list[Sequence[TensorInfo]]
) -> Sequence[TensorInfo]:
    """The set of shapes that takes the arrays in the fewest samples."""
    names = [tensor.name for tensor in variants[0]]
    check_names([name for name in arrays if name != LABEL or name in names], variants[0], subject)
    if len(variants) == 1:
        return variants[0]
    counts = {}
    for at, inputs in enumerate(variants):
        with suppress(Error):
            found = {_rows_and_count(subject, arrays[x.name].shape, x)[1] for x in inputs}
            if len(found) == 1:
                counts[at] = found.pop()
    if not counts:
        given = shapes_text(TensorInfo(x.name, x.dtype, arrays[x.name].shape) for x in variants[0])
        raise Error(
            f"{subject} has {given}. Give it one of the model's sets of shapes: "
            f"{'; '.join(map(shapes_text, variants))}."
        )
    return variants[min(counts, key=counts.__getitem__)]


def shapes_text(inputs: Iterable[TensorInfo]) -> str:
    return ", ".join(f"{tensor.name!r} {shape_text(tensor.axes)}" for tensor in inputs)


def _cut(subject: str, arrays: _Arrays, inputs: Sequence[TensorInfo]) -> Iterator[Sample]:
    cuts = {
        tensor.name: _rows_and_count(subject, arrays[tensor.name].shape, tensor)
        for tensor in inputs
    }
    counts = {count for _, count in cuts.values()}
    if len(counts) > 1:
        listed = ", ".join(f"{count} of {name!r}" for name, (_, count) in cuts.items())
        raise Error(f"{subject} has {listed}. Give every input the same number of samples.")
    for at in range(max(counts, default=1)):
        sample = {}
        for tensor in inputs:
            array, rows = arrays[tensor.name], cuts[tensor.name][0]
            try:
                part = (
                    array[at * rows : (at + 1) * rows]
                    if array.shape or isinstance(array, _ArrayStream)
                    else array
                )
            except DAMAGED_FILE as error:
                raise _unreadable(subject, error) from None
            part = _typed(subject, part, tensor)
            rank = len(tensor.shape)
            sample[tensor.name] = part.reshape((1, *part.shape)[part.ndim + 1 - rank :])
        yield sample


def _rows_and_count(subject: str, shape: tuple[int, ...], tensor: TensorInfo) -> tuple[int, int]:
    """How much of axis 0 makes one sample, and how many samples there are."""
    if tensor.takes(shape) or tensor.takes((1, *shape)):
        return math.prod(shape[:1]), 1
    if shape and tensor.takes(shape[1:]):
        return 1, shape[0]
    batch = tensor.typical_shape[0] if tensor.shape else 0
    # A single axis that varies is a sequence, which would mean something else in pieces.
    is_batched = len(shape) > 1 or not tensor.dims
    if shape and batch and is_batched and tensor.takes((batch, *shape[1:])):
        if (rest := shape[0] % batch) and not tensor.takes((rest, *shape[1:])):
            raise Error(
                f"{subject} has {shape[0]} rows of {tensor.name!r}, which do not divide into the "
                f"model's batches of {batch}. Add or drop some."
            )
        return batch, -(-shape[0] // batch)
    raise Error(
        f"{subject} gives {tensor.name!r} the shape {shape_text(shape)}, but the model takes "
        f"{shape_text(tensor.axes)}. Give that shape, or several of them stacked along axis 0."
    )
