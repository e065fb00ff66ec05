"""Copy the golden model's weights into the target: all of them, or none."""

from msprobe_core.experiment.weights.copying import copy_weights, transfer
from msprobe_core.experiment.weights.mapping import WeightMapping

__all__ = ["WeightMapping", "copy_weights", "transfer"]
