"""From a model to the library that runs one step of training, or of re-estimation."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import tvm

from ..backends import backend_for
from ..ir.graph import Graph
from ..pipeline.building import build_module
from ..pipeline.phases import Phase, Settings, run_phases
from ..schedules.space import by_rule
from ..schedules.targets import host_target
from ..support.progress import Progress
from .batch_norm import ExpandBatchNorm
from .forward import import_forward
from .gradients import Differentiate, check_gradients
from .loss import AttachLoss, Loss
from .lowering import LowerTraining
from .network import Network
from .outputs import step_outputs
from .simulation import Simulation


@dataclass(frozen=True)
class StepSpec:
    share: int  # samples on each rank, with padding
    ranks: int
    batch_statistics: bool
    loss: Loss | None  # without one there is no backward pass


def check_trainable(network: Network, loss: Loss) -> None:
    module = _forward(network, Simulation(network), StepSpec(network.batch, 1, False, loss))
    check_gradients(Graph(module["main"]), network.trainable)


def build_step(
    network: Network, simulation: Simulation, spec: StepSpec, progress: Progress
) -> bytes:
    """For the host. The phases before LAYOUT make operators that have no gradient."""
    target, settings = host_target(), Settings(packs_at_run_time=True)
    backend = backend_for(target, by_rule)
    with progress.step("Rewriting the graph"):
        module = run_phases(_forward(network, simulation, spec), settings, Phase.LAYOUT)
        if spec.loss is not None:
            module = Differentiate(network.trainable, backend)(module)
        module = run_phases(LowerTraining(backend)(module), settings, Phase.FUSE)
    outputs = list(step_outputs(Graph(module["main"])))
    with tempfile.TemporaryDirectory(prefix="tvmprec-") as scratch:
        return build_module(module, outputs, target, Path(scratch), progress).read_bytes()


def _forward(network: Network, simulation: Simulation, spec: StepSpec) -> tvm.IRModule:
    module = import_forward(network, simulation, spec.share, has_loss=spec.loss is not None)
    if spec.loss is not None:
        module = AttachLoss(spec.loss, list(network.results))(module)
    return ExpandBatchNorm(spec.batch_statistics, spec.ranks)(module)
