"""Times Keras's calls, and runs many steps in one where that pays. docs/speed.md describes both."""

from surefit.step_fusion.feature import StepFusion

__all__ = ["StepFusion"]
