"""A model's digest follows what it computes, and nothing else."""

import numpy as np
import pytest
from onnx import helper, numpy_helper, parser

import tvmprec
from tvmprec.frontend.digest import digest_of
from tvmprec.support.digests import same_model

TEXT = """<ir_version: 9, opset_import: ["": 17, "my": 1]>
    g (float[N,4] x) => (float[N,4] y) { h = my.Bend(x) y = Add(h, w) }
    <domain: "my", opset_import: ["": 17]>
    Bend<slope: float = 0.5>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""


def variant(old="", new="", name="w", shape=(4,), dtype="float32"):
    made = parser.parse_model(TEXT.replace(old, new))
    made.graph.initializer.append(numpy_helper.from_array(np.zeros(shape, dtype), name))
    return made


def with_sparse(value):
    parts = [numpy_helper.from_array(np.array([x]), "s") for x in (value, 0)]
    (made := variant()).graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [4]))
    return made


def test_what_changes_the_result_changes_the_digest():
    edits = [("LeakyRelu", "Elu"), ("0.5", "0.25"), ("17, ", "18, "), ("17]", "16]"), ("my.B", "B")]
    models = [variant(), *(variant(*edit) for edit in edits), with_sparse(1.0), with_sparse(2.0)]
    models += [variant(name="v"), variant(shape=(4, 1)), variant(dtype="int32")]
    first, *others = digests = list(map(digest_of, models))
    assert len(set(digests)) == len(models)
    assert not any(same_model(first, other) for other in others)


def test_input_shapes_metadata_and_unused_imports_do_not():
    other = variant("N,4", "2,4")
    other.doc_string = other.functions[0].doc_string = "notes"
    other.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    assert digest_of(other) == digest_of(variant())


def test_only_a_whole_first_half_stands_for_a_digest():
    digest = digest_of(variant())
    assert same_model(digest[:16], digest) and same_model(digest, digest[:16])
    assert not any(same_model(digest[:length], digest) for length in (0, 8, 20))


def test_files_of_a_model_with_another_function_are_refused(tmp_path):
    digest, other = digest_of(variant()), variant("LeakyRelu", "Elu")
    seen = tvmprec.Statistics(digest, 1, {})
    for stored in ({"plan": tvmprec.Plan("fp32", {}, model=digest)}, {"calibration": seen}):
        with pytest.raises(tvmprec.Error, match="another model"):
            tvmprec.compile(other, tmp_path / "model.so", shapes={"x": (1, 4)}, **stored)
    with pytest.raises(tvmprec.Error, match="cannot be merged"):
        seen.merge(tvmprec.Statistics(digest_of(other), 1, {}))
    assert tvmprec.Statistics(digest[:16], 1, {}).merge(seen).model == digest
