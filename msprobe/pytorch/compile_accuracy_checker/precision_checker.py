"""The import path of mindstudio-probe's `PrecisionChecker`."""

from msprobe_torch.experiments.precision_checker import CompareResult, ModuleDiff, PrecisionChecker, TensorDiff

__all__ = ["CompareResult", "ModuleDiff", "PrecisionChecker", "TensorDiff"]
