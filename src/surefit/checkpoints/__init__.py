"""Checkpoints from which the same command goes on as if it had never stopped. docs/resume.md describes them."""

from surefit.checkpoints.feature import install

__all__ = ["install"]
