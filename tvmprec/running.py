"""Runs a library over a data set."""

import zipfile
from collections import defaultdict

import numpy as np

from .data import Data, samples
from .files import PathLike, check_writable, replacing
from .progress import show_progress
from .runtime.loader import load


def run_to_file(
    library: PathLike, inputs: Data, output: PathLike, threads: int
) -> dict[str, tuple[int, ...]]:
    """Writes an .npz, and gives its arrays' shapes.

    The results of several samples are joined along axis 0 if that is the inputs' batch axis, and
    are stacked on a new one if not.
    """
    check_writable(output, (library, inputs))
    results = defaultdict(list)
    with load(library, threads) as model, show_progress() as progress:
        for sample in progress.track(samples(inputs, model.inputs), "Running samples"):
            for name, array in model.run(sample).items():
                results[name].append(array)
        batches = {tensor.shape[:1] for tensor in model.inputs if tensor.shape}
    shapes = {}
    # np.savez would take an output that is named "file" for its own argument.
    with replacing(output) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, arrays in results.items():
            join = np.concatenate if arrays[0].shape[:1] in batches else np.stack
            whole = join(arrays) if len(arrays) > 1 else arrays[0]
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, whole)
            shapes[name] = whole.shape
    return shapes
