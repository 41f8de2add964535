"""Private names with which libraries turn to the operating system when they are given no seed."""

from surefit.compat.hooks import Target

NUMPY = Target("numpy.random.bit_generator", "randbits")
TENSORFLOW = Target("tensorflow.python.framework.random_seed", "get_seed", "op_seed")
"""The function that gives an operation its two seeds, or None twice."""
