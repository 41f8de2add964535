"""Checkpoints from which the same command goes on as if it had never stopped. docs/resume.md describes them."""
