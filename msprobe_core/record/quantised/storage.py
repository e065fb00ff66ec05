"""What the tensors of a module say of whether it is quantised."""

import math
from contextlib import suppress
from typing import Any

from msprobe_core.numerics.dtypes import canonical_dtype
from msprobe_core.quantisation.grids import may_be_on_grid
from msprobe_core.record.backend import HookManager

_CODES = ("int8", "uint8", "float8", "float4", "int16", "uint16", "int32", "uint32")
_FEWEST_WEIGHTS = 16


class StoredWeights:
    """What a module holds itself, as parameters, buffers or plain attributes."""

    def __init__(self, hooks: HookManager, module: Any) -> None:
        self.matrices: list[Any] = []
        """Those of floats."""
        self.codes: list[Any] = []
        """The tensors of narrow numbers, into which several codes may be packed."""
        kind = hooks.tensors.type
        attributes = [value for value in vars(module).values() if isinstance(value, kind)]
        for tensor in (*hooks.parameters(module).values(), *hooks.buffers(module).values(), *attributes):
            dtype = canonical_dtype(str(tensor.dtype))
            with suppress(RuntimeError):  # a lazy module's parameter has no shape yet
                if math.prod(tensor.shape) < _FEWEST_WEIGHTS:
                    continue
                if dtype.startswith(_CODES):
                    self.codes += [tensor] if len(tensor.shape) > 1 or "8" in dtype else []
                elif "float" in dtype and len(tensor.shape) > 1:
                    self.matrices.append(tensor)


def holds_codes(hooks: HookManager, module: Any) -> bool:
    return hooks.packs_weight(module) or bool(StoredWeights(hooks, module).codes)


def holds_quantised_weight(hooks: HookManager, module: Any, may_wait: bool = True) -> bool:
    """Whether its storage says so. Without `may_wait`, no tensor on an accelerator is read."""
    if hooks.packs_weight(module):
        return True
    stored = StoredWeights(hooks, module)
    readable = (tensor for tensor in stored.matrices if may_wait or hooks.is_on_host(tensor))
    arrays = (array for array in map(hooks.tensors.to_numpy, readable) if array is not None)
    return bool(stored.codes) or any(may_be_on_grid(array) for array in arrays)
