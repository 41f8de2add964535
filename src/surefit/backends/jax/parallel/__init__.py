"""Exact data parallelism on JAX.

The step stays the one-device program. Its rows are shared out, its state is replicated, and XLA partitions it.
"""
