"""Picks the CPU's instruction and algorithm for a product, and packs its weights to suit."""

from dataclasses import replace

from ..lowering.backend import Weighted
from ..lowering.launch import Launch, Operand, launch
from ..passes.graph import tensor_of
from ..schedules.cpu.convolution import (
    Convolution,
    convolution,
    pack_weights,
    padding_row,
    widens_its_rows,
    without_saturation,
)
from ..schedules.cpu.instructions import VectorUnit
from ..schedules.cpu.product_space import product_space
from ..schedules.cpu.winograd import winograd
from ..schedules.kernel import Tensor
from ..schedules.space import Chooser


def launch_product(product: Weighted, unit: VectorUnit, choose: Chooser) -> Launch:
    stored = tensor_of(product.source)
    dot = unit.dots[stored.dtype]
    spec = Convolution(
        Tensor(stored.shape, dot.activation), dot, product.window, product.groups, product.epilogue
    )
    spec = without_saturation(product.weights, spec)
    pick = choose(product_space(spec, unit))
    knobs, padding = pick.choice, padding_row(spec, product.zero_point)
    source: Operand = product.source
    if not knobs.winograd and spec.source != stored:
        if widens_its_rows(spec, knobs):
            spec = replace(spec, source=stored)
        else:
            source = product.widened_source()
    return launch(
        winograd if knobs.winograd else convolution,
        (spec, knobs, unit),
        [source, pack_weights(product.weights, spec, unit), padding, *product.epilogue_operands],
        product.epilogue.output,
        operations=product.operations,
        pick=pick,
        takes_pitch=True,
    )
