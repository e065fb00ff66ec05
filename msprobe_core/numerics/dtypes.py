"""One name for each dtype, whichever framework spells it, and how finely it rounds."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_ALIASES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "long": "int64",
    "bool_": "bool",
    "float8e4m3fn": "float8_e4m3fn",
    "float8e5m2": "float8_e5m2",
}


@cache
def canonical_dtype(spelling: str) -> str:
    """NumPy's name for a dtype: `torch.float32` and `Float32` both give `float32`."""
    name = spelling.rpartition(".")[2].lower()
    return _ALIASES.get(name, name)


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The NumPy dtype of a canonical name, bfloat16 and float8 included. Raises TypeError if there is none."""
    return np.dtype(getattr(ml_dtypes, name, name))


def is_float(name: str) -> bool:
    return "float" in name or "complex" in name


@cache
def roundoff(name: str) -> float:
    """The largest relative error of rounding to a dtype; 0 for integers and unknown dtypes."""
    try:
        return float(ml_dtypes.finfo(numpy_dtype(name)).eps) / 2
    except (TypeError, ValueError):
        return 0.0
