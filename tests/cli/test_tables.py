"""How layers are grouped in the summary and the profile."""

import re

from tvmprec.calibration.timing import Timing
from tvmprec.cli import tables
from tvmprec.runtime.info import Layer


def layer(name, op, kernel, operations=0):
    return Layer(name, op, "fp32", kernel, [name], [], None, operations)


LAYERS = [
    layer("a", "MatMul", "attention 5x16 fma + rows", 10**6),
    layer("b", "MatMul", "generic + rows + matmul 4x16 fma", 10**6),
    layer("c", "MatMul", "matmul 10x8 fma + rows", 5 * 10**6),
    layer("d", "Softmax", "rows + generic"),
]


def rows(capsys):
    first = capsys.readouterr().out.split("\n\n")[0]
    return [re.split(r"\s\s+", line.strip()) for line in first.splitlines()[1:]]


def test_the_summary_names_the_kernel_that_does_the_work(capsys):
    tables.print_summary(LAYERS)
    found = [(row[0], row[-1]) for row in rows(capsys)]
    assert found == [("2", "matmul fma"), ("1", "attention fma"), ("1", "rows")]


def test_the_profile_starts_with_the_slowest_kind(capsys):
    timed = list(zip(LAYERS, [1e-3, 3e-3, 3e-3, 5e-3], strict=True))
    tables.print_profile(Timing(3, 0.012, 0.012, timed, dict.fromkeys("abc", 4e9)))
    assert rows(capsys) == [
        ["2", "MatMul", "fp32", "6.000", "50.0%", "1", "25%", "matmul fma"],
        ["1", "Softmax", "fp32", "5.000", "41.7%", "rows"],
        ["1", "MatMul", "fp32", "1.000", "8.3%", "1", "25%", "attention fma"],
    ]
