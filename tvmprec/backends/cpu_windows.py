"""Launches a pool or a depthwise convolution, alone or with the convolution that feeds it."""

from dataclasses import replace

from ..ir.graph import dtype_of
from ..lowering.backend import Weighted
from ..lowering.launch import Argument, Launch, launch
from ..lowering.steps import NARROWINGS
from ..schedules.cpu.chain import chain, chain_space, pays
from ..schedules.cpu.channelwise import channelwise, window_space
from ..schedules.cpu.instructions import VectorUnit
from ..schedules.epilogue import Result, Step
from ..schedules.space import Chooser, by_rule
from ..schedules.specs import Channelwise
from .cpu_products import convolution_of, launch_product, with_operands


def launch_window(
    spec: Channelwise, operands: list[Argument], operations: int, unit: VectorUnit, choose: Chooser
) -> Launch:
    pick, result = choose(window_space(spec, unit)), spec.epilogue.output

    def absorb(position: int, writer: Launch) -> Launch | None:
        product = writer.work if position == 0 else None
        # One layer of the report stands for both, so they must have one precision.
        if not isinstance(product, Weighted) or dtype_of(product.source) != spec.source.dtype:
            return None
        # Whether it is absorbed must not depend on the tuning logs.
        if product.epilogue.shuffle or (writer.pick and writer.pick.space.default.winograd):
            return None
        product, second = _with_fp32_between(product, spec)
        if not pays(first := convolution_of(product, unit), second, unit):
            return None
        own = choose(chain_space(first, second, unit))
        if own.choice.apart:  # They remain one layer, whatever the logs say.
            written = replace(launch_product(product, unit, by_rule, may_round=False), pick=own)
            return launch(
                channelwise, (second, pick.space.default, unit), [written, *operands[1:]], result,
                operations=operations, pick=own, takes_pitch=True,
            )  # fmt: skip
        first, read = with_operands(product, first, own.choice, unit)
        settings = second, pick.space.default, first, own.choice, unit
        return launch(
            chain, settings, [*read, *operands[1:]], result,
            operations=product.operations + operations, pick=own, takes_pitch=True,
        )  # fmt: skip

    alone = launch(
        channelwise, (spec, pick.choice, unit), operands, result,
        operations=operations, pick=pick, takes_pitch=True,
    )  # fmt: skip
    return replace(alone, absorb=absorb)


def _with_fp32_between(product: Weighted, spec: Channelwise) -> tuple[Weighted, Channelwise]:
    """Rows that stay in the cache gain nothing from 16 bits, and each tap would widen them."""
    steps = product.epilogue.steps
    narrowings = [Step(name, (Result(len(steps) - 1),)) for name in NARROWINGS.values()]
    if not steps or steps[-1] not in narrowings:
        return product, spec
    output, source = (replace(x, dtype="float32") for x in (product.epilogue.output, spec.source))
    epilogue = replace(product.epilogue, output=output, steps=steps[:-1])
    return replace(product, epilogue=epilogue), replace(spec, source=source)
