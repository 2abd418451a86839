"""Convolutions whose weights are known only at run time, and are packed by an earlier kernel."""

from dataclasses import astuple

from ..ir.graph import Expr, Graph, Var, tensor_of
from ..ir.packing import packed_conv, window_and_groups
from ..schedules.epilogue import Epilogue
from ..schedules.specs import Channelwise, depthwise_packing
from ..schedules.window import Window
from .backend import Backend, PackedConv
from .launch import Launch, as_argument


def pack_and_convolve(source: Expr, weights: Expr, conv: PackedConv, backend: Backend) -> Expr:
    """`weights` are [filters, *window, channels of a group]."""
    if conv.is_depthwise:
        packing = depthwise_packing(conv.groups, conv.window)
    else:
        packing = backend.packing(conv)
    packed = packing.of_value(weights)
    return packed_conv(source, packed, astuple(conv.window), conv.groups, conv.result.shape)


def lower_packed(graph: Graph, anchor: Var, backend: Backend) -> Launch:
    (window, groups), operands = window_and_groups(graph.values[anchor]), graph.operands(anchor)
    conv = PackedConv(tensor_of(operands[0]), Window(*window), groups, tensor_of(anchor))
    arguments = list(map(as_argument, operands))
    if not conv.is_depthwise:
        return backend.packed_conv(conv, arguments)
    pixels, epilogue = conv.result.shape[:-1], Epilogue(conv.result)
    spec = Channelwise("depthwise", conv.source, conv.window, pixels, epilogue)
    return backend.channelwise(spec, arguments, conv.operations)
