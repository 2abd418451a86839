"""What fine-tuning aims for: the labels, or else the outputs of the float32 model."""

import math

import numpy as np

from ..calibration.host import on_host
from ..pipeline.model import LayeredModel
from ..support.errors import Error, quoted, shape_text
from .dataset import Dataset, spooled
from .loss import Loss
from .network import Network
from .training import Objective


def classification(network: Network, labels: np.ndarray) -> Objective:
    shapes = list(network.results.values())
    if len(shapes) != 1 or sum(extent > 1 for extent in shapes[0]) != 1:
        found = "; ".join(f"{k!r} ({shape_text(x)})" for k, x in network.results.items()) or "none"
        raise Error(
            "Labels need one float32 output, with a score for each of several classes, but the "
            f"model has {found}. Leave the labels out to train towards the float32 outputs."
        )
    (name,), classes = network.results, math.prod(shapes[0])
    if len(wrong := np.flatnonzero((labels < 0) | (labels >= classes))):
        raise Error(
            f"Sample {wrong[0]} has the label {labels[wrong[0]]}, which is out of range: {name!r} "
            f"has {classes} classes. Give labels from 0 to {classes - 1}."
        )

    def targets(rows: np.ndarray) -> dict[str, np.ndarray]:
        ones = labels[rows, None] == np.arange(classes)
        return {name: ones.astype("float32").reshape(-1, *shapes[0][1:])}

    return Objective(Loss(), targets)


def imitation(network: Network, original: LayeredModel, dataset: Dataset) -> Objective:
    with on_host(original) as model:
        batches = dataset.batches(network.batch, np.arange(dataset.count))
        runs = map(model.run, original.progress.track(batches, "Running the float32 model"))
        outputs = spooled({name: run[name] for name in network.results} for run in runs)
    powers = {
        name: sum(float(np.square(row, dtype="float64").sum()) for row in rows) / len(rows) or 1.0
        for name, rows in outputs.items()
    }
    if wrong := [name for name, power in powers.items() if not math.isfinite(power)]:
        raise Error(f"The float32 model's {quoted(wrong)} is not finite. Check the data.")
    return Objective(Loss(powers), lambda rows: {name: x[rows] for name, x in outputs.items()})
