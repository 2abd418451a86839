"""A model in float32, divided into layers. Plans, calibration and every library start here."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import tvm

from ..ir.graph import Expr, Graph, dtype_of, shape_of
from ..ir.passes import Pass
from ..precision.layers import Layers
from ..precision.plan import LayerPlan, Plan
from ..runtime.info import TensorInfo
from ..support.progress import Progress


@dataclass
class LayeredModel:
    module: tvm.IRModule
    outputs: list[str]
    digest: str
    pinned: dict[str, str]
    progress: Progress
    others: list["LayeredModel"] = field(default_factory=list)  # the same, for further shapes
    layers: Layers = field(init=False)

    def __post_init__(self) -> None:
        self.layers = Layers(Graph(self.module["main"]))

    @property
    def inputs(self) -> list[TensorInfo]:
        return [port_of(param.name, param) for param in self.layers.graph.params]

    @property
    def input_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(map(shape_of, self.layers.graph.params))

    @property
    def variants(self) -> list["LayeredModel"]:
        return [self, *self.others]

    @property
    def input_sets(self) -> list[list[TensorInfo]]:
        return [variant.inputs for variant in self.variants]

    def transformed(self, step: Pass) -> "LayeredModel":
        others = [other.transformed(step) for other in self.others]
        return replace(self, module=step(self.module), others=others)

    def planned(self, plan: Plan) -> Iterator[tuple["LayeredModel", Plan]]:
        """Each variant with its plan. Another shape can have simplified to other layers."""
        yield self, plan
        for other in self.others:
            own = {name: entry for name, entry in plan.layers.items() if name in other.layers}
            for name in other.layers.keys() - own.keys():
                own[name] = LayerPlan("fp32", "the first shape, which was planned, lacks it")
            yield other, replace(plan, layers=own)


def port_of(name: str, value: Expr) -> TensorInfo:
    return TensorInfo(name, dtype_of(value), shape_of(value))
