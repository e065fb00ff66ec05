"""The import paths of mindstudio-probe. Everything here is re-exported from msprobe_core and the backends."""

from msprobe_core import __version__
from msprobe_core.errors import MsprobeError

__all__ = ["MsprobeError", "__version__"]
