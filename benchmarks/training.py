"""The time of one ResNet-18 training step, beside PyTorch's where that is installed."""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np

from examples.demo.resnet18 import INPUT, resnet18
from tvmprec.adaptation.checkpoint import State
from tvmprec.adaptation.dataset import Dataset
from tvmprec.adaptation.network import Network
from tvmprec.adaptation.objectives import classification
from tvmprec.adaptation.simulation import Simulation
from tvmprec.adaptation.training import Trainer
from tvmprec.support.progress import Progress

_CLASSES, _SIDE, _LR, _MOMENTUM = 1000, 224, 1e-3, 0.9

# It may run in another environment. It prints its version and a step's seconds in each layout.
_PYTORCH = """
import json, statistics, sys, time, torch
from torch import nn

batch, steps, threads = map(int, sys.argv[1:])
torch.set_num_threads(threads)

def unit(a, b, side, stride):
    return nn.Sequential(nn.Conv2d(a, b, side, stride, side // 2, bias=False), nn.BatchNorm2d(b))

class Block(nn.Module):
    def __init__(self, a, b):
        super().__init__()
        self.body = nn.Sequential(unit(a, b, 3, b // a), nn.ReLU(True), unit(b, b, 3, 1))
        self.skip = unit(a, b, 1, 2) if a != b else nn.Identity()

    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu_()

def seconds(memory_format):
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    net = nn.Sequential(
        unit(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1), *map(Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000),
    ).to(memory_format=memory_format)
    optimizer = torch.optim.SGD(net.parameters(), 1e-3, 0.9)
    x = torch.randn(batch, 3, 224, 224).to(memory_format=memory_format)
    labels, times = torch.randint(1000, (batch,)), []
    for _ in range(steps + 1):
        start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), labels).backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])

layouts = torch.contiguous_format, torch.channels_last
print(json.dumps([torch.__version__, *map(seconds, layouts)]))
"""


def random_weights(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """A step's time does not depend on their values."""
    weights = {"fc.weight": rng.normal(0, 0.04, (_CLASSES, 512)), "fc.bias": np.zeros(_CLASSES)}

    def add(conv: str, norm: str, filters: int, channels: int, side: int) -> None:
        deviation = (2 / channels) ** 0.5 / side
        weights[f"{conv}.weight"] = rng.normal(0, deviation, (filters, channels, side, side))
        for name, value in {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}.items():
            weights[f"{norm}.{name}"] = np.full(filters, value)

    add("conv1", "bn1", 64, 3, 7)
    for layer, width in enumerate((64, 128, 256, 512), 1):
        for block, channels in (
            (f"layer{layer}.0", max(64, width // 2)),
            (f"layer{layer}.1", width),
        ):
            add(f"{block}.conv1", f"{block}.bn1", width, channels, 3)
            add(f"{block}.conv2", f"{block}.bn2", width, width, 3)
            add(f"{block}.downsample.0", f"{block}.downsample.1", width, channels, 1)
    return {name: array.astype("float32") for name, array in weights.items()}


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def our_seconds(batch: int, steps: int) -> tuple[float, float]:
    """To compile, and for a whole step of `adapt`: batch, both passes and update."""
    rng = np.random.default_rng(0)
    network = Network(resnet18(random_weights(rng), _SIDE), None, quantizes=False)
    labels = rng.integers(_CLASSES, size=batch)
    dataset = Dataset({INPUT: rng.normal(size=(batch, 3, _SIDE, _SIDE))}, network.inputs)
    trainer = Trainer(network, Simulation(network), dataset, batch, 0, Progress())
    state, objective = State(dict(network.arrays)), classification(network, labels)
    start = time.perf_counter()
    with trainer.workers(objective.loss, batch_statistics=True) as workers:
        compiling = time.perf_counter() - start
        times = [
            timed(lambda: trainer.step(workers, state, objective, _LR, _MOMENTUM))
            for _ in range(steps + 1)
        ]
    return compiling, statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=3, help="that are timed, after one more")
    parser.add_argument("--torch-python", metavar="PATH", help="of an environment with PyTorch")
    arguments = parser.parse_args()
    threads = len(os.sched_getaffinity(0))
    compiling, ours = our_seconds(arguments.batch, arguments.steps)
    print(f"A batch of {arguments.batch} on {threads} threads, compiled in {compiling:.0f} s\n")
    print("| Engine | Seconds a step | tvmprec's ratio |\n| --- | --- | --- |")
    print(f"| tvmprec | {ours:.2f} | |")
    python = arguments.torch_python or (importlib.util.find_spec("torch") and sys.executable)
    if not python:
        print("\nPyTorch is not installed. Install it, or give --torch-python.")
        return
    numbers = map(str, (arguments.batch, arguments.steps, threads))
    version, *theirs = json.loads(subprocess.check_output([python, "-c", _PYTORCH, *numbers]))
    for layout, seconds in zip(("channels first", "channels last"), theirs, strict=True):
        print(f"| PyTorch {version}, {layout} | {seconds:.2f} | {ours / seconds:.2f} |")


if __name__ == "__main__":
    main()
