"""TVM's own MetaSchedule on one convolution, with its default rules, search and timer."""

import os
import tempfile
import time
from contextlib import suppress
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, te, tirx, topi
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

_TRIALS_A_ROUND = 16


class _TimeIsUp(Exception):
    pass


tvm_ffi.register_error("TimeIsUp", _TimeIsUp)  # Else it leaves TVM as a RuntimeError.


@derived_object
class _Deadline(ms.measure_callback.PyMeasureCallback):
    def __init__(self, end: float) -> None:
        self._end = end

    def apply(self, *_: object) -> None:
        if time.monotonic() > self._end:
            raise _TimeIsUp


@derived_object
class _Builder(ms.builder.PyBuilder):
    """In this process. The stock one spends its time-out on importing the tensor intrinsics."""

    def build(self, inputs: list[Any]) -> list[Any]:
        return [self._one(x.mod, x.target) for x in inputs]

    def _one(self, module: tvm.IRModule, target: tvm.target.Target) -> Any:
        try:
            # Weights are repacked ahead of time, as ours are.
            module = s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(
                module
            )
            built = tirx.build(module, target=target)
        except RuntimeError as error:
            return ms.builder.BuilderResult(None, str(error))
        return ms.builder.BuilderResult(ms.builder.local_builder.default_export(built), None)


def _convolution(side: int, channels: int, filters: int, window: int) -> tirx.PrimFunc:
    x = te.placeholder((1, side, side, channels))
    w = te.placeholder((window, window, channels, filters))
    y = topi.nn.conv2d_nhwc(x, w, 1, window // 2, 1)
    return te.create_prim_func([x, w, y]).with_attr("layout_free_buffers", [1])


def tune(
    shape: tuple[int, int, int, int], threads: int, seconds: float
) -> tuple[float, int, float]:
    """The best kernel's seconds, the trials, and their seconds. It ends only between rounds."""
    import tvm.s_tir.tensor_intrin  # Half a minute, which is not counted against it.

    os.environ["TVM_NUM_THREADS"] = str(threads)
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": threads})
    runner = ms.runner.LocalRunner()
    database, start = ms.database.MemoryDatabase(), time.monotonic()
    callbacks = [*ms.MeasureCallback.create("default"), _Deadline(start + seconds)]
    with tempfile.TemporaryDirectory() as folder, suppress(_TimeIsUp):
        ms.tune_tir(
            _convolution(*shape), target, folder, 100_000, num_trials_per_iter=_TRIALS_A_ROUND,
            builder=_Builder(), runner=runner, database=database, measure_callbacks=callbacks,
        )  # fmt: skip
    times = [min(map(float, x.run_secs)) for x in database.get_all_tuning_records() if x.run_secs]
    return min(times), len(times), time.monotonic() - start
