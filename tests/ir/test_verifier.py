"""Each fault that the verifier is there for."""

from dataclasses import replace

import numpy as np
import pytest
import tvm
from tvm import relax

import tvmprec
from tvmprec.ir.graph import typed
from tvmprec.ir.passes import Pass
from tvmprec.ir.provenance import Source
from tvmprec.ir.rewriting import Emitter
from tvmprec.ir.verifier import problems
from tvmprec.ir.weights import QuantizedWeight

X = relax.Var("x", relax.TensorType((2, 4), "float32"))
WEIGHT = QuantizedWeight.per_channel(np.arange(-64, 64, 8, "int8").reshape(4, 4), np.ones(4), 1)


def module_of(write, **sources):
    emitter = Emitter()
    emitter.sources = sources
    return tvm.IRModule(
        {"main": emitter.function([X], write(emitter.bind), {"global_symbol": "main"})}
    )


def twice(first, second):
    return lambda bind: bind(relax.op.exp(bind(relax.op.exp(X), first)), second)


def product(weight):
    return lambda bind: bind(relax.op.matmul(X, bind(weight.call(), "w")), "y")


def test_a_sound_module_has_no_problem():
    assert list(problems(module_of(product(WEIGHT)))) == []


@pytest.mark.parametrize(
    ("write", "sources", "problem"),
    [
        (lambda bind: bind(relax.op.exp(relax.Var("z", X.ty)), "y"), {}, "not well-formed"),
        (lambda bind: bind(typed(relax.op.exp(X), (4, 2), "float32"), "y"), {}, "not well-formed"),
        (twice("a", "a"), {}, "'a' names 2 variables"),
        (twice("a", "b"), {"a": Source(layer="a")}, "'b' is in no layer"),
        (twice("a", "b"), {"a": Source("lost")}, "'lost', which is no node"),
        (lambda bind: bind(relax.op.unique(X), "y"), {}, "'y' has no known shape"),
        (lambda bind: bind(relax.op.exp(WEIGHT.call()), "y"), {}, "exactly one product"),
        (product(replace(WEIGHT, group=(2, 1))), {}, "for each group"),
        (product(replace(WEIGHT, bits=4)), {}, "over 4 bits"),
    ],
)
def test_a_fault_is_found(write, sources, problem):
    assert problem in next(problems(module_of(write, **sources)))


@pytest.mark.internal_error
def test_the_tests_verify_after_every_pass():
    careless = Pass("Careless", lambda _: module_of(twice("a", "a")))
    with pytest.raises(tvmprec.Error, match="After Careless, 'a' names 2"):
        careless(module_of(twice("a", "b")))
