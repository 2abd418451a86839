"""A model in float32, divided into layers. Plans, calibration and every library start here."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import tvm

from ..frontend.source import Streaming
from ..ir.control import requirements_of, usual_values
from ..ir.extents import Shape, Size, is_fixed, least, most, symbols_in, value_of
from ..ir.graph import Expr, Graph, dtype_of, shape_of
from ..ir.passes import Pass
from ..ir.state import passed_inputs
from ..precision.layers import Layers
from ..precision.plan import LayerPlan, Plan
from ..runtime.dims import Dim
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
    max_length: int | None = None
    streaming: Streaming = field(default_factory=Streaming)
    layers: Layers = field(init=False)

    def __post_init__(self) -> None:
        self.layers = Layers(Graph(self.module["main"]))

    @property
    def inputs(self) -> list[TensorInfo]:
        return inputs_of(self.layers.graph)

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
    return TensorInfo(name, dtype_of(value), tuple(map(most, shape_of(value))))


def inputs_of(graph: Graph) -> list[TensorInfo]:
    shapes = list(map(shape_of, graph.params))
    usual = usual_values(symbols_in(n for x in shapes for n in x), requirements_of(graph))

    def axis(n: Size) -> int | Dim:
        return n if is_fixed(n) else Dim(least(n), most(n), value_of(n, usual))

    def port(x: Expr, shape: Shape) -> TensorInfo:
        labels = tuple(None if is_fixed(n) else n.factor.number for n in shape)
        return replace(TensorInfo.of(x.name, dtype_of(x), list(map(axis, shape))), labels=labels)

    return [port(x, shape_of(x)) for x in passed_inputs(graph)]
