"""Kernel templates and their lowering by TVM. Nothing here knows about graphs."""
