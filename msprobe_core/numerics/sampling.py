"""The part of a large weight that a trace reads. It belongs to the trace's format."""

import math
from typing import Any

_MOST = 1 << 15  # elements
_FEWEST_COLUMNS = 8


def sample_of(tensor: Any) -> Any:
    """A view with the first columns of every row, so that no token's or expert's row is left out or singled out."""
    share = math.prod(tensor.shape) // _MOST
    if share < 2:
        return tensor
    if len(tensor.shape) == 1:
        return tensor[::share]
    return tensor[:, : max(tensor.shape[1] // share, _FEWEST_COLUMNS)]
