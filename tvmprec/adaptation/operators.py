"""The Relax operators that only training has. None of them is left when kernels are chosen."""

from collections.abc import Sequence

from tvm import ir

from ..ir.graph import Expr

for _name in ("trainable_batch_norm", "straight_through_round", "sum_over_ranks"):
    ir.register_op_attr(f"relax.{_name}", "FPurity", True)
    ir.register_op_attr(f"relax.{_name}", "FInferType", lambda call, *_: call.args[0].ty)


def trainable_batch_norm(x: Expr, weights: Sequence[Expr], epsilon: float) -> Expr:
    """`weights` are its scale, shift, stored mean and stored variance, all inputs of the step."""
    return ir.Call("relax.trainable_batch_norm", [x, *weights], {"epsilon": epsilon})


def straight_through_round(x: Expr) -> Expr:
    """Rounds to a whole number, and has the gradient of the identity."""
    return ir.Call("relax.straight_through_round", [x])


def sum_over_ranks(x: Expr, hook: Expr) -> Expr:
    """The sum of every rank's `x`. `hook` holds the address of the function that computes it."""
    return ir.Call("relax.sum_over_ranks", [x, hook])
