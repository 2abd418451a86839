"""Tuning and the GPU check, on the emulated GPU. Its times mean nothing."""

import dataclasses
import os
import subprocess
import sys
import tarfile

import numpy as np
import pytest

from benchmarks import gpu_check
from tests.support.fake_gpu import gpu  # noqa: F401
from tests.support.graphs import check, model, weights
from tvmprec.backends import cuda
from tvmprec.cli import main
from tvmprec.tuning.records import SHIPPED, log_files, read_records

pytestmark = pytest.mark.usefixtures("gpu")


def test_tuning_writes_a_log_that_compile_uses(tmp_path, monkeypatch):
    """The default pads one row to 256, so that any clock finds the others faster."""
    by_rule = cuda.product_space

    def few(*arguments):
        space = by_rule(*arguments)
        wasteful = dataclasses.replace(space.default, rows=256, warp_rows=64, depth=32, stages=2)
        return dataclasses.replace(
            space, default=wasteful, choices=lambda: [wasteful, *space.choices()[:2]]
        )

    monkeypatch.setattr(cuda, "product_space", few)
    product = model("g (float[1,64] x) => (float[] y) { y = MatMul(x, w) }", w=weights(64, 64))
    (path := tmp_path / "model.onnx").write_bytes(product.SerializeToString())
    logs, options = tmp_path / "logs", ["--target", "cuda-sm80", "--precision", "bf16"]
    assert not main(["tune", str(path), "--logs", str(logs), "--minutes", "0.5", *options])
    records = list(read_records(logs / "cuda-sm80.jsonl"))
    assert {(record.device, record.threads) for record in records} == {("Emulated GPU", 0)}
    assert [record.kind for record in records].count("trial") == 2
    (kept,) = (record.knobs for record in records if record.kind == "kept")
    (layer,) = check(product, tmp_path, "bf16", target="cuda-sm80", logs=logs).layers
    assert "Emulated GPU" in layer.schedule
    assert f"matmul {kept['rows']}x{kept['columns']} HMMA" in layer.kernel and kept["rows"] == 16


def test_no_emulated_timing_ships():
    devices = {record.device for path in log_files(SHIPPED) for record in read_records(path)}
    assert "Emulated GPU" not in devices


def test_the_gpu_check_passes_and_can_fail(tmp_path):
    options = ["--targets", "cuda-sm80", "--models", "tails", "--precisions", "int8"]
    gpu_check.main(["--output", str(tmp_path / "bundle.tar.gz"), *options])
    with tarfile.open(tmp_path / "bundle.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")

    def start():
        command = [sys.executable, "gpu-check/check.py", "--seconds", "0"]
        environment = os.environ | {"PYTHONPATH": ""}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    assert "All libraries passed" in start().stdout
    arrays = dict(np.load(path := tmp_path / "gpu-check/tails.npz"))
    np.savez(path, **arrays | {"wanted": arrays["wanted"] * 1.2})
    result = start()
    assert result.returncode and "FAILED: its error exceeds" in result.stdout
