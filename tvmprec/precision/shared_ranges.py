"""The scale that each tensor is stored with. A selection in int8 ties several to one scale."""

from ..ir.graph import Expr, array_of, is_constant
from ..support.errors import Error
from .layers import Layers, Role
from .plan import Plan
from .ranges import scale_and_zero_point


class SharedRanges:
    def __init__(self, layers: Layers, plan: Plan) -> None:
        self._tensors, self._grids = plan.tensors, layers.grids
        self._tied: dict[Expr, set[Expr]] = {}
        self._selected: set[Expr] = set()  # Their operands' ranges cover them.
        self._known: dict[Expr, tuple[float, int]] = {}
        for name, entry in plan.layers.items():
            if name in layers and layers[name].role is Role.SELECTION and entry.precision == "int8":
                layer = layers[name]
                tensors = [*layer.operands, *layer.weights, *layer.members]
                self._tie(tensors)
                self._selected.update(layer.members)

    def _tie(self, tensors: list[Expr]) -> None:
        """Into the largest set, or a long chain of selections would take quadratic time."""
        merged = max((self._tied.setdefault(x, {x}) for x in tensors), key=len)
        for tensor in tensors:
            if (other := self._tied[tensor]) is not merged:
                merged |= other
                self._tied.update(dict.fromkeys(other, merged))

    def of(self, tensor: Expr) -> tuple[float, int]:
        """The scale and the zero point. A quantized model's own come before the plan's ranges."""
        if tensor not in self._known:
            tensors = self._tied.get(tensor, {tensor})
            self._known.update(dict.fromkeys(tensors, self._shared(tensors)))
        return self._known[tensor]

    def _shared(self, tensors: set[Expr]) -> tuple[float, int]:
        for tied in tensors:
            if grid := self._grids.get(tied):
                return grid.scale, grid.zero_point
        ends: list[float] = []
        for tied in tensors:
            if is_constant(tied):
                ends += [float(array_of(tied).min()), float(array_of(tied).max())]
            elif tied.name in self._tensors:
                ends += self._tensors[tied.name].range
            elif tied not in self._selected:
                raise Error(
                    f"There is no int8 range for {tied.name!r}. Compile from calibration data, "
                    "with overrides for the layers that you want changed."
                )
        return scale_and_zero_point(min(ends), max(ends))
