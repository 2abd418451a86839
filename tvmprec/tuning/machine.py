"""Names the machine that a timing holds for."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..runtime.gpu import visible_gpu


@dataclass(frozen=True)
class Machine:
    device: str  # the CPU's or GPU's model
    threads: int  # 0 on a GPU

    def __str__(self) -> str:
        threads = f", {self.threads} thread{'s' * (self.threads > 1)}"
        return self.device + threads * (self.threads > 0)


def cpu_model(cpuinfo: str) -> str:
    """Virtual machines give many CPUs one name, so the numbers are part of it."""

    def values(field: str) -> str:
        found = re.findall(rf"^{field}\s*:[ \t]*(.*?)\s*$", cpuinfo, re.MULTILINE)
        return "+".join(sorted(set(filter(None, found))))

    if values("CPU part"):
        return f"Arm {values('CPU implementer')} {values('CPU part')}"
    return f"{values('model name') or 'CPU'} ({values('cpu family')}/{values('model')})"


def this_machine(threads: int = 0, on_gpu: bool = False) -> Machine:
    if on_gpu and (gpu := visible_gpu()):
        return Machine(gpu.name, 0)
    try:
        cpuinfo, cores = Path("/proc/cpuinfo").read_text(), len(os.sched_getaffinity(0))
    except (OSError, AttributeError):
        cpuinfo, cores = "", os.cpu_count() or 1
    return Machine(cpu_model(cpuinfo), threads or min(cores, _quota() or cores))


def _quota() -> int:
    """A container's, in cores, as runtime/c/cpu.c reads it."""
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return 0
    return -(-quota // period)
