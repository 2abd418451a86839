"""Whatever can change a kernel's code changes its key, or leaves it with none."""

import dataclasses
import os
import time

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import tirx

from tvmprec.backends import versions
from tvmprec.backends.fingerprint import Fingerprints
from tvmprec.schedules.cpu import x86
from tvmprec.schedules.epilogue import Operand, Result
from tvmprec.schedules.targets import CUDA_TARGETS, TARGETS

DOT = x86.AVX2.dots["uint8"]


def fingerprint(value):
    return Fingerprints({}).of(value)


def function_of(number):
    return tvm_ffi.StructuralKey(tirx.PrimFunc([], tirx.Evaluate(tirx.const(number, "float64"))))


def test_values_that_python_takes_for_equal_differ():
    values = [
        *(0, 0.0, -0.0, False, None, "", b"", (), [], {}, frozenset()),
        *(1, 1.0, True, "1", np.float32(1), np.float64(1), np.int64(1), np.True_),
        *(float("nan"), -float("nan"), float("inf"), 0.1, np.nextafter(0.1, 1).item()),
        *((1, (2,)), ((1,), 2), (1, 2), (2, 1), ("1, 2",), ("float", "000000000000f03f")),
        *(Operand(1), Result(1), {"a": 1}, {"a": True}),
        *map(function_of, (0.0, -0.0, float("nan"), 0.1, np.nextafter(0.1, 1).item())),
        DOT,
        dataclasses.replace(DOT, forms=()),  # compare=False
        dataclasses.replace(DOT, suits=DOT.forms[0].suits),  # the same lambda, with another closure
        dataclasses.replace(DOT, apply=DOT.forms[-1].apply),
        *(target.unit for target in TARGETS),
        *(target.gpu for target in CUDA_TARGETS),
    ]
    found = list(map(fingerprint, values))
    assert None not in found
    assert len(set(found)) == len(values)


def test_copies_agree():
    def make():
        return float("nan"), function_of(1.5), dataclasses.replace(x86.AVX2), x86._in_int16(2)

    assert fingerprint(make()) == fingerprint(make())


@dataclasses.dataclass(frozen=True)
class Foreign:
    number: int = 1


class Count(int):
    pass


@pytest.mark.parametrize(
    "value",
    [
        object(),
        Foreign(),
        Count(1),
        np.zeros(1),
        len,
        dataclasses.replace(x86.AVX2, dots={"uint8": dataclasses.replace(DOT, apply=function_of)}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_not_ours_has_none(value):
    assert fingerprint((1, value)) is None


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Gives a template of a package with a linked folder, and a function that imports it anew."""
    package, linked = tmp_path / "package", tmp_path / "linked"
    for folder in (package, linked):
        folder.mkdir()
        (folder / "code.py").write_text("one")
    (package / "schedules").symlink_to(linked)
    monkeypatch.setattr(versions, "_PACKAGE", package)
    monkeypatch.setattr(versions, "__file__", str(package / "code.py"))

    def imported():
        versions._source_digest.cache_clear()
        monkeypatch.setattr(versions, "IMPORTED_NS", time.time_ns() + 10**9)
        return versions.code_version()

    yield linked / "code.py", imported
    versions._source_digest.cache_clear()


def test_an_edit_changes_the_version(checkout):
    template, imported = checkout
    before = imported()
    assert imported() == before
    template.write_text("two")
    assert imported() not in (before, None)


def test_an_edit_after_the_import_leaves_no_version(checkout):
    template, imported = checkout
    assert imported() is not None
    os.utime(template, ns=(versions.IMPORTED_NS + 10**9,) * 2)
    assert versions.code_version() is None


def test_tvm_and_its_settings_are_part_of_the_version(checkout, monkeypatch):
    before = checkout[1]()
    with tvm.transform.PassContext(config={"tirx.disable_vectorize": True}):
        assert versions.code_version() != before
    monkeypatch.setattr(tvm, "__version__", "next")
    assert versions.code_version() != before
