"""The paths of mindstudio-probe that need no framework."""

from msprobe_core.single_save.comparing import SingleComparator
from msprobe_core.single_save.saving import SingleSave

__all__ = ["SingleComparator", "SingleSave"]
