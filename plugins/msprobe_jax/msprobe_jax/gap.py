"""Hold the results of the recorded pass to those of the program's own call. XLA fuses the two differently."""

from collections.abc import Collection
from typing import Any

import numpy as np

from msprobe_core.numerics.dtypes import Array
from msprobe_jax.marks import is_array
from msprobe_jax.values import Value

_BOUNDS = {(False, False): 1e-3, (False, True): 1e-2, (True, False): 0.1, (True, True): 0.5}
"""By whether the call works in half precision, and whether the result comes from gradients."""
_NOISY_SHARE = 0.05  # of the elements that come from gradients: Adam makes a full step of a bias's rounding noise


def gap_between(recorded: list[Value], real: list[Any], contents: Collection[str]) -> str:
    """Empty if rounding explains all differences."""
    is_half = "bfloat16" in contents or "float16" in contents
    wrong, wrong_size, late_size = "", 0, 0
    for place, (value, array) in enumerate(zip(recorded, real, strict=True)):
        if not is_array(array):
            continue
        ours, theirs = _finite(value.array), _finite(array)
        if array.dtype.kind in "iub":
            error = np.count_nonzero(ours != theirs) / (ours.size or 1)
        else:
            error = float(np.linalg.norm(ours - theirs) / (max(np.linalg.norm(ours), np.linalg.norm(theirs)) or 1.0))
        late_size += array.size if value.is_late else 0
        if error > _BOUNDS[is_half, value.is_late]:
            wrong, wrong_size = f"result {place} differs by {error:.1e}", wrong_size + array.size
            if not value.is_late:
                return wrong
    return wrong if wrong_size > _NOISY_SHARE * late_size else ""


def _finite(array: Any) -> Array:
    """The same NaN or Inf in both passes is no gap."""
    wide = np.asarray(array, np.complex128 if np.iscomplexobj(array) else np.float64)
    return np.nan_to_num(wide, nan=1e30, posinf=1e30, neginf=-1e30)
