"""Exact data parallelism on torch, with one process a device.

Every process runs the one-device step on the whole batch. Only layer calls are split: a process computes a window of
the rows, and the results are gathered. docs/torch.md describes it.
"""
