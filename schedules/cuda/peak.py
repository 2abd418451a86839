"""A loop that shows how fast one instruction can go on the device that runs the library."""

from tvm import tirx

from ..builder import constant_like
from .builder import GpuBuilder, GpuStage, address, pure
from .devices import WARP, Gpu
from .tiles import STEP_BYTES

_THREADS, _CHAINS, _REPEATS = 256, 8, 512


def peak(weight_type: str, gpu: Gpu) -> tuple[GpuStage, int]:
    """Independent sums of operands in registers, and how many operations the stage does."""
    instruction, builder = gpu.instruction(weight_type), GpuBuilder(_THREADS)
    sums, words = builder.array(4 * _CHAINS, instruction.accumulator), builder.array(4, "uint32")
    zero = builder.let(builder.block >> 30)  # The compiler cannot know that this is 0.
    with builder.repeat(4 * _CHAINS) as at:
        builder.store(sums, at, (zero * at).astype(instruction.accumulator))
    with builder.repeat(4) as at:
        builder.store(words, at, (zero * (at + 1)).astype("uint32"))
    factor = builder.let(zero.astype("float32"))
    with builder.repeat(_REPEATS, unrolled=False), builder.repeat(_CHAINS) as chain:
        if instruction.helper:
            builder.call(instruction.helper, address(sums, chain * 4), *[address(words)] * 2)
        else:
            for at in (chain * 4 + lane for lane in range(4)):
                builder.store(sums, at, pure("float32", "fmaf", sums.load(at), factor, factor))
    total = sum((sums.load(at) for at in range(1, 4 * _CHAINS)), sums.load(0))
    with builder.when(tirx.NE(total, constant_like(total, 0))):
        builder.fail()
    products = 16 * 8 * STEP_BYTES // instruction.operand_bytes // WARP if instruction.helper else 4
    blocks = 32 * gpu.multiprocessors
    return builder.finish(blocks), 2 * products * _CHAINS * _REPEATS * _THREADS * blocks
