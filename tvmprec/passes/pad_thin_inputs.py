"""Pads an image ahead of its first convolution, in the kernel that moves its channels last.

With three channels, a border test for each tap would cost more than the tap. With no border, a
whole row of the window is one run in memory.
"""

from tvm import ir, relax

from ..ir import kinds, windows
from ..ir.graph import Expr, Var, array_of, shape_of
from ..ir.passes import Pass, function_pass
from ..ir.rewriting import Rewriter

_THIN_CHANNELS = 8


def PadThinInputs() -> Pass:
    return function_pass("PadThinInputs", lambda graph: _Padder(graph).run())


class _Padder(Rewriter):
    def rewrite(self, var: Var) -> Expr:
        graph, call = self.graph, super().rewrite(var)
        if graph.op(var) not in kinds.CONVOLUTIONS or windows.channels_first(call):
            return call
        source, padding = graph.operands(var)[0], list(map(int, call.attrs.padding))
        if shape_of(source)[-1] >= _THIN_CHANNELS or call.attrs.groups != 1 or not any(padding):
            return call
        stored, rank = kinds.stored(graph, source), len(padding) // 2
        widths = [0, 0, *(padding[axis + end] for axis in range(rank) for end in (0, rank)), 0, 0]
        zero = array_of(graph.operands(source)[2]) if graph.op(source) == "dequantize" else 0
        padded = relax.op.nn.pad(self.new(stored), widths, "constant", float(zero))
        padded = self.helper(padded, stored.name)
        if stored != source:
            widening = graph.values[source]
            padded = ir.Call(widening.op, [padded, *widening.args[1:]], widening.attrs)
        return windows.channels_last_call(call, [padded, call.args[1]], padding=[0] * len(padding))
