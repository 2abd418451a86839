"""Compiles a pretrained ResNet-18 in three precisions. Run it with `make demo`."""
