"""Calls in a Relax function that name their kernel, and the library that runs such a function."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import tvm
from tvm import relax, tirx

from ..backends import backend_for
from ..export.link import Engine
from ..ir.graph import Expr, Graph, dtype_of, shape_of, tensor_of
from ..ir.provenance import Source, with_sources
from ..lowering import templates
from ..lowering.backend import Backend
from ..lowering.launch import Argument, Launch, as_argument, launch
from ..lowering.sequence import add_routine
from ..lowering.sites import lower_sites
from ..passes.fuse_layers import FuseLayers
from ..pipeline.library import Library
from ..precision.plan import Plan
from ..runtime.info import Layer, TensorInfo, Variant
from ..schedules.builder import Builder, index
from ..schedules.kernel import Kernel
from ..schedules.space import by_rule
from ..schedules.targets import host_target
from ..support.progress import Progress

NAMED_CALL = "call_dps_packed"

_SUM_OVER_RANKS = """#include <stdint.h>
typedef int32_t hook(const float *, float *, int64_t);
int32_t rt_sum_over_ranks(uint64_t function, uint64_t source, uint64_t result, int64_t count) {
  return ((hook *)function)((const float *)source, (float *)result, count);
}
"""


class Kernels:
    def __init__(self) -> None:
        self.target = host_target()
        self.backend = backend_for(self.target, by_rule)
        self._launches: dict[str, Callable[[list[Argument]], Launch]] = {}

    def call(
        self,
        describe: Callable[[list[Argument]], Launch],
        operands: Sequence[Expr],
        shape: Sequence[int],
    ) -> Expr:
        name = f"launch{len(self._launches)}"
        self._launches[name] = describe
        return relax.op.call_dps_packed(name, list(operands), relax.TensorType(shape, "float32"))

    def sum_over_ranks(self, x: Expr, hook: Expr) -> Expr:
        """`hook` holds the address of the function that does it."""
        tensor = tensor_of(x)
        return self.call(
            lambda operands: launch(_call_hook, (tensor.size,), operands, tensor),
            [x, hook],
            tensor.shape,
        )

    def library(self, func: relax.Function, outputs: Sequence[str], progress: Progress) -> bytes:
        """For the host. Each kernel is a layer of its own."""
        graph = Graph(func)
        apart = {v.name: v.name if graph.op(v) == NAMED_CALL else "fusible" for v in graph.values}
        module = FuseLayers()(tvm.IRModule({"main": _with_layers(func, apart)}))
        own = {var.name: var.name for var in Graph(module["main"]).values}
        module["main"] = _with_layers(module["main"], own)
        sites = lower_sites(module, self.backend, progress, self._lower)
        with tempfile.TemporaryDirectory(prefix="tvmprec-") as scratch:
            library = _HookedLibrary(self.target, by_rule, Path(scratch))
            routine = add_routine(library.assembler, Graph(module["main"]), sites, progress)
            layers = {
                call.layer: Layer(call.layer or "", "", "fp32", call.label, [], [], None, 0)
                for call in routine.calls
            }
            inputs = [_port(param.name, param) for param in graph.params]
            results = list(map(_port, outputs, graph.outputs))
            library.variants.append(Variant(inputs, results, list(layers.values())))
            with progress.step("Generating code and linking"):
                return library.link("fp32", Plan("fp32", {}).to_json())[0].read_bytes()

    def _lower(self, func: relax.Function, backend: Backend) -> Launch:
        graph = Graph(func)
        last = graph.outputs[0]
        if graph.op(last) != NAMED_CALL:
            return templates.lower(func, backend)
        describe = self._launches[graph.values[last].args[0].global_symbol]
        return describe(list(map(as_argument, graph.operands(last))))


class _HookedLibrary(Library):
    """TIR cannot call through a pointer, so a line of C does."""

    def engine(self) -> Engine:
        engine = super().engine()
        (self._folder / "hook.c").write_text(_SUM_OVER_RANKS)
        return replace(engine, written=(*engine.written, "hook.c"))


def _with_layers(func: relax.Function, layers: dict[str, str]) -> relax.Function:
    return with_sources(func, {name: Source(layer=layer) for name, layer in layers.items()})


def _port(name: str, value: Expr) -> TensorInfo:
    return TensorInfo(name, dtype_of(value), shape_of(value))


def _call_hook(count: int) -> Kernel:
    """It has one task, so it runs on the caller's thread."""
    builder = Builder()
    source, hook, result = map(builder.argument, ("float32", "uint64", "float32"))
    arguments = (hook.load(0), source.address(0), result.address(0), index(count))
    succeeded = builder.let(tirx.call_extern("int32", "rt_sum_over_ranks", *arguments))
    with builder.when(tirx.NE(succeeded, tirx.const(1, "int32"))):
        builder.fail()
    return Kernel("sum over ranks", (builder.finish(1),))
