"""Runs one node in ONNX's reference evaluator."""

import warnings
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

from .refusals import judged_by_onnx


def evaluated(
    node: onnx.NodeProto, opset: int, arrays: Sequence[np.ndarray | None]
) -> list[np.ndarray]:
    """The outputs that have a name."""
    if node.op_type == "Unsqueeze" and opset < 13 and arrays[0] is not None:
        # The evaluator inserts the axes one by one, which is right only if they ascend from 0.
        return [np.expand_dims(arrays[0], tuple(node.attribute[0].ints))]
    feeds = {name: x for name, x in zip(node.input, arrays, strict=True) if x is not None}
    inputs, outputs = (
        list(map(helper.make_empty_tensor_value_info, side))
        for side in (feeds, filter(None, node.output))
    )
    graph = helper.make_graph([node], "constant", inputs, outputs)
    with warnings.catch_warnings(action="ignore"), judged_by_onnx():
        results = ReferenceEvaluator(graph, opsets={node.domain: opset}).run(None, feeds)
    return list(map(np.asarray, results))
