"""Whether the C kernels were built. Without them NumPy gives the same numbers."""

import logging
from functools import cache

MISSING = (
    "the C kernels were not built, so recording and comparing tensors are several times slower."
    " Install a C compiler and Python's headers, then install msprobe-core again."
)


@cache
def warn_of_missing_kernels() -> None:
    logging.getLogger("msprobe").warning("msprobe: %s", MISSING)
