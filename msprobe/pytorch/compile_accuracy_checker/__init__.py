"""Checking compiled modules against their eager forms."""

from msprobe_torch.precision_checker import PrecisionChecker

__all__ = ["PrecisionChecker"]
