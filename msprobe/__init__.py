"""Find the call to blame when two runs of a model disagree. `compare_models` takes two models, `compare` two dumps.

This package holds the import paths that users write. The code is in msprobe_core and the backends.
PYTEST_DONT_REWRITE, as there.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from msprobe_core import __version__
from msprobe_core.errors import MsprobeError

if TYPE_CHECKING:
    from msprobe_core.experiment.comparison import compare_models
    from msprobe_core.experiment.weights import copy_weights
    from msprobe_core.monitor.grad_probe.similarity import GradComparator
    from msprobe_core.record.building.builder import DumpBuilder
    from msprobe_core.workflow import Comparison, compare

__all__ = [
    "Comparison",
    "DumpBuilder",
    "GradComparator",
    "MsprobeError",
    "__version__",
    "compare",
    "compare_models",
    "copy_weights",
]

# Imported on first use, so that a training script does not pay for the comparison.
_HOMES = {
    "compare_models": "experiment.comparison",
    "copy_weights": "experiment.weights",
    "compare": "workflow",
    "Comparison": "workflow",
    "DumpBuilder": "record.building.builder",
    "GradComparator": "monitor.grad_probe.similarity",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'msprobe' has no attribute {name!r}")
    return getattr(import_module(f"msprobe_core.{_HOMES[name]}"), name)
