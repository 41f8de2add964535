"""Surefit's part in each step on Keras's PyTorch backend."""
