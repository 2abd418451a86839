"""Samples in any order. They are kept in a temporary file, so they need not fit in memory."""

import hashlib
import itertools
import os
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from ..data.images import Images
from ..data.samples import LABEL, Data, Sample, samples
from ..runtime.info import TensorInfo
from ..support.errors import Error
from ..support.files import DAMAGED_FILE
from .worker import Arrays


class Dataset:
    def __init__(self, data: Data, inputs: Sequence[TensorInfo], reads_labels: bool = True) -> None:
        """`inputs` are for one sample."""
        data, has_labels = _peeked(data) if reads_labels else (data, False)
        has_labels = has_labels and all(tensor.name != LABEL for tensor in inputs)
        labelled = [*inputs, *[TensorInfo(LABEL, "int64", (1,))] * has_labels]
        digest = hashlib.sha256()

        def checked() -> Iterator[Sample]:
            for number, sample in enumerate(samples(data, labelled)):
                for name, array in sample.items():
                    if not np.isfinite(array).all():
                        raise Error(
                            f"Sample {number} has NaN or infinity in {name!r}. Remove or repair it."
                        )
                    digest.update(array.tobytes())
                yield sample

        self.arrays = spooled(checked())
        self.labels = self.arrays.pop(LABEL) if has_labels else None
        self.count, self.digest = len(self.arrays[inputs[0].name]), digest.hexdigest()[:16]

    def batches(self, size: int, order: np.ndarray) -> Iterator[Sample]:
        """The last one is filled up with the first samples."""
        for start in range(0, len(order), size):
            rows = order[np.arange(start, start + size) % len(order)]
            yield {name: array[rows] for name, array in self.arrays.items()}


def spooled(parts: Iterable[Mapping[str, np.ndarray]]) -> Arrays:
    """Joined along axis 0."""
    with ExitStack() as stack:
        files, forms = {}, {}
        for part in parts:
            for name, array in part.items():
                if name not in files:
                    files[name] = stack.enter_context(tempfile.TemporaryFile(prefix="tvmprec-"))
                    forms[name] = array.dtype, array.shape[1:]
                files[name].write(array.tobytes())
        for file in files.values():
            file.flush()
        return {
            name: np.asarray(np.memmap(files[name], dtype, "r")).reshape(-1, *shape)
            for name, (dtype, shape) in forms.items()
        }


def _peeked(data: Data) -> tuple[Data, bool]:
    """The data, and whether it has labels. What is wrong with it is found when it is read."""
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        files = path.iterdir() if os.fspath(data) and path.is_dir() else [path]
        return data, any(map(_has_labels, files))
    if isinstance(data, Mapping):
        return data, LABEL in data
    if isinstance(data, Images | np.ndarray) or not isinstance(data, Iterable):
        return data, False
    rest = iter(data)
    first = list(itertools.islice(rest, 1))
    return itertools.chain(first, rest), any(isinstance(x, Mapping) and LABEL in x for x in first)


def _has_labels(path: Path) -> bool:
    with suppress(*DAMAGED_FILE):
        if path.is_file() and not path.name.startswith("."):
            with zipfile.ZipFile(path) as archive:
                return f"{LABEL}.npy" in archive.namelist()
    return False
