"""A few of ONNX's own operator tests. `python -m benchmarks.conformance` runs them all."""

import numpy as np
import pytest

from benchmarks import conformance
from tests.support import graphs
from tvmprec.frontend.node import CONVERTERS

# Forms that no other test here covers.
SAMPLE = [
    "attention_4d_gqa_with_past_and_present_fp16",
    "attention_4d_with_qk_matmul_softmax",
    "bitcast_float32_to_int32",
    "bitshift_right_uint64",
    "causal_conv_with_state_with_bias",
    "constant_pad_negative_pads",
    "cumprod_1d_exclusive",
    "deform_conv_with_mask_bias",
    "eyelike_with_dtype",
    "gridsample_volumetric_bilinear_align_corners_0",
    "linear_attention_gated",
    "maxunpool_export_without_output_shape",
    "mod_float16_mixed_sign_fmod_0",
    "pow_types_int64_float32",
    "reduce_max_bool_inputs",
    "reduce_log_sum_exp_float16_large_sum",
    "scan_sum",
    "split_zero_size_splits_opset18",
]


def test_a_sample_of_onnx_node_tests(tmp_path):
    cases = {case.name.removeprefix("test_"): case for case in conformance.cases()}
    verdicts = {name: cases[name].verdict(tmp_path) for name in SAMPLE if name in cases}
    if len(verdicts) < len(SAMPLE) / 2:
        pytest.skip("This version of onnx has other tests.")
    assert verdicts == dict.fromkeys(verdicts, ("passed", ""))


@pytest.mark.internal_error
def test_a_bug_counts_as_a_crash_and_not_as_a_refusal(tmp_path, monkeypatch):
    model = graphs.model("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    case = conformance.Case("relu", model, {"x": np.ones(2, "f4")}, [np.ones(2, "f4")])
    monkeypatch.setitem(CONVERTERS, "Relu", lambda node: node.inputs[9])
    assert case.verdict(tmp_path)[0] == "crashed"
