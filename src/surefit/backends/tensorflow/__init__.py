"""Surefit's part in Keras's steps on the TensorFlow backend."""
