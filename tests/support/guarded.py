"""Runs a library with a guard page after each input, and after each buffer whose size varies.

Kernels may read a little past a buffer's end, so its guard page lies that far behind it. The arena
is filled with NaN before each run, which shows a write into that gap or a read of an earlier run.
"""

import ctypes
import math
import mmap

import numpy as np
import pytest

import tvmprec
from tvmprec.export import memory
from tvmprec.ir.extents import most, symbols_in, value_of
from tvmprec.pipeline import library
from tvmprec.runtime.calls import CTensor
from tvmprec.runtime.tensors import DTYPE_CODES
from tvmprec.schedules.kernel import OVERREAD_BYTES

PAGE = mmap.PAGESIZE
_libc = ctypes.CDLL(None)


def _protect(address, flags):
    assert not _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(PAGE), flags)


def _round_up(size, step):
    return (size + step - 1) // step * step


def between_guards(array, offset):
    """A copy that starts so many bytes behind an unreadable page. Another follows its last."""
    pages = _round_up(offset + array.nbytes, PAGE)
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * PAGE), "uint8")
    for start in (0, PAGE + pages):
        _protect(memory.ctypes.data + start, 0)
    copy = memory[PAGE + offset :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _before_a_guard(array):
    size = _round_up(array.nbytes, PAGE)
    pages = np.frombuffer(mmap.mmap(-1, size + PAGE), "uint8")
    _protect(pages.ctypes.data + size, 0)
    placed = pages[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    placed[...] = array
    return placed


def _own_regions(lives, region_of):
    """Each buffer gets a filler, a region of its own, and then the gap with the guard page."""
    sizes = []
    for block in lives:
        is_early = all(x.is_input for x in symbols_in([block.nbytes]))
        own = _round_up(block.nbytes if is_early else most(block.nbytes), memory.ALIGNMENT)
        region_of[block] = len(sizes) + 1
        sizes += [-(own + OVERREAD_BYTES) % PAGE, own, OVERREAD_BYTES + PAGE]
    return sizes


class Guarded:
    """For a model with one set of shapes."""

    def __init__(self, model, folder, **options):
        plans = {}

        def plan_memory(program):
            plan = memory.plan_memory(program)
            plans[plan.arena_bytes] = program.routines[0], plan
            return plan

        reuse = memory._reuse
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(memory, "_share_regions", _own_regions)
            patch.setattr(memory, "_reuse", lambda *given: _round_up(reuse(*given), PAGE))
            patch.setattr(library, "plan_memory", plan_memory)
            self.report = tvmprec.compile(model, folder / "guarded.so", **options)
        # Other libraries are built to calibrate this one, and to measure it.
        self._routine, self._plan = plans[tvmprec.inspect(self.report.library)["arena_bytes"]]
        self.model, self._arena = tvmprec.load(self.report.library, threads=2), None

    def run(self, feed):
        feed = {name: _before_a_guard(np.asarray(array)) for name, array in feed.items()}
        self.model.run(feed)  # It refuses sizes that the layout below does not hold for.
        self._arena = self._arena or self._find_arena(feed)
        ports = zip(self._routine.shapes, self.model.inputs, strict=False)
        sizes = {
            n.factor.number: given
            for shape, port in ports
            for n, given in zip(shape, feed[port.name].shape, strict=True)
            if not isinstance(n, int)
        }
        ((start, regions),) = self._plan.regions
        ends = np.cumsum([start, *(value_of(size, sizes) for size in regions)]).tolist()
        ctypes.memset(self._arena, 0xFF, ends[-1])
        guards = [self._arena + end - PAGE for end in ends[3::3]]
        for guard in guards:
            _protect(guard, 0)
        try:
            results = self.model.run(feed)
        finally:
            for guard in guards:
                _protect(guard, mmap.PROT_READ | mmap.PROT_WRITE)
        gaps = [(guard - OVERREAD_BYTES, OVERREAD_BYTES) for guard in guards]
        for buffer, result in zip(self._routine.outputs, results.values(), strict=True):
            if buffer.part_of is None and result.nbytes == _value(buffer.nbytes, sizes):
                used = self._plan.offset(buffer) + result.nbytes
                gaps.append((self._arena + used, most(buffer.nbytes) - result.nbytes))
        for address, size in gaps:
            assert ctypes.string_at(address, size) == b"\xff" * size, "a write past a buffer's end"
        return results

    def _find_arena(self, feed):
        model = self.model
        inputs, outputs = (CTensor * len(feed))(), (CTensor * len(model.outputs))()
        for at, port in enumerate(model.inputs):
            array = feed[port.name]
            shape = (ctypes.c_int64 * array.ndim)(*array.shape)
            inputs[at] = CTensor(array.ctypes.data, shape, array.ndim, DTYPE_CODES[port.dtype])
        assert not model._calls["run"](model._handle, inputs, len(inputs), outputs, len(outputs))
        return outputs[0].data - self._plan.offset(self._routine.outputs[0])


def _value(size, sizes):
    return value_of(size, sizes) if all(x.is_input for x in symbols_in([size])) else math.nan
