"""From an ONNX file to Relax, keeping its names."""
