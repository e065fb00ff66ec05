"""Checking compiled modules against their eager forms."""

from msprobe_torch.experiments.precision_checker import PrecisionChecker

__all__ = ["PrecisionChecker"]
