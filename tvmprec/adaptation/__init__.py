"""Batch-norm re-estimation and fine-tuning. The compiler does not import this."""
