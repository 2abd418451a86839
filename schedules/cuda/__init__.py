"""Templates for NVIDIA GPUs. TVM turns their TIR into CUDA source."""
