"""Our own library is the only engine: it calibrates, compares and searches too."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..pipeline.building import build_library
from ..pipeline.model import LayeredModel
from ..precision.plan import Plan
from ..runtime.loader import Model, load
from ..schedules.targets import Target, host_target


@contextmanager
def on_host(
    model: LayeredModel,
    plan: Plan | None = None,
    *,
    exposed: Sequence[str] = (),
    rounded_for: Target | None = None,
) -> Iterator[Model]:
    """The model, built for this CPU and loaded. Without a plan it is in float32."""
    with tempfile.TemporaryDirectory(prefix="tvmprec-") as scratch:
        path, _ = build_library(
            model,
            plan or Plan("fp32", {}),
            host_target(),
            Path(scratch),
            exposed=exposed,
            rounded_for=rounded_for,
        )
        with load(path) as loaded:
            yield loaded
