"""Whether the C kernels were built. Without them NumPy gives the same numbers."""

import logging
from functools import cache

try:
    from msprobe_core.numerics import _kernel, _pairwise
except ImportError:
    _kernel = _pairwise = None  # type: ignore[assignment]

MISSING = (
    "the C kernels were not built, so recording and comparing tensors are several times slower."
    " Install a C compiler and Python's headers, then install msprobe-core again."
)


def are_built() -> bool:
    return _kernel is not None and _pairwise is not None


def describe_kernels() -> str:
    return f"in C, with {_kernel.VECTORS} vectors" if are_built() else "in NumPy"


@cache
def warn_of_missing_kernels() -> None:
    logging.getLogger("msprobe").warning("msprobe: %s", MISSING)
