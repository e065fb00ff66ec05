"""In mindstudio-probe, `msprobe.pytorch.compare` is both a package and a function. So this package can be called."""

import sys
from types import ModuleType

from msprobe_core.workflow import peer_interface


class _Callable(ModuleType):
    __call__ = staticmethod(peer_interface.compare)


sys.modules[__name__].__class__ = _Callable
