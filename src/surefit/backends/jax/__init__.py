"""Surefit's part in Keras's steps on the JAX backend."""
