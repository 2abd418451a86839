"""The loss of one rank's share of a batch."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tvm import relax
from tvm.relax import op

from ..ir.graph import Graph, constant, shape_of
from ..ir.passes import Pass, function_pass
from ..ir.rewriting import Rewriter
from . import worker
from .outputs import with_outputs


@dataclass(frozen=True)
class Loss:
    """Softmax cross-entropy, unless `powers` gives each output's mean sum of squares."""

    powers: Mapping[str, float] = field(default_factory=dict)


def AttachLoss(loss: Loss, outputs: Sequence[str]) -> Pass:
    """The model's `outputs` give way to the loss."""
    return function_pass("AttachLoss", lambda graph: _attach(graph, loss, outputs))


def _attach(graph: Graph, loss: Loss, outputs: Sequence[str]) -> relax.Function:
    rewriter, inputs, terms = Rewriter(graph), graph.by_name(), []
    rewriter.run()
    (share,) = shape_of(inputs[worker.SHARES])
    for name, output in zip(outputs, graph.outputs, strict=False):
        rows = (share, math.prod(shape_of(output)[1:]))
        target = op.reshape(inputs[worker.TARGET + name], rows)
        if loss.powers:
            error = op.reshape(rewriter.new(output), rows) - target
            each = op.sum(error * error, [1], True) / constant(loss.powers[name], "float32")
        else:
            source = graph.viewed(output)
            logits = graph.operands(source)[0] if graph.op(source) == "softmax" else output
            odds = op.nn.log_softmax(op.reshape(rewriter.new(logits), rows), 1)
            each = op.negative(op.sum(odds * target, [1], True))
        terms.append(op.reshape(each, (share,)))
    total = op.sum(functools.reduce(op.add, terms) * inputs[worker.SHARES], [0], True)
    return with_outputs(rewriter, {worker.LOSS: rewriter.helper(total, worker.LOSS)})
