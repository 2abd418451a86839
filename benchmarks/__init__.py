"""Measures tvmprec beside ONNX Runtime and OpenVINO. See docs/benchmarks.md."""
