"""Tell where each array that is handed over came from: by the object if it was seen before, and else by its values."""

from collections.abc import Container, Hashable
from typing import Any

import numpy as np
import xxhash

from msprobe_core.numerics.dtypes import Array


class ArrayOrigins:
    """It keeps no array alive. An id counts only with the same values, since a runtime may reuse its buffers."""

    def __init__(self) -> None:
        self._by_object: dict[Hashable, str] = {}
        self._by_values: dict[Hashable, str] = {}

    def origin(self, given: Any, array: Array, row: str, is_weight: bool, among: Container[str] | None) -> str:
        """The row in which the values first appeared. If `among` lacks the earlier row, the call at `row` made them.

        Equal values do not make two weights one: all norms begin with a weight of ones.
        """
        raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        values = array.dtype, array.shape, xxhash.xxh3_128_intdigest(raw.data)
        origin = self._by_object.get((id(given), values))
        if origin is None and not is_weight:
            origin = self._by_values.get(values)
        if origin is None or (among is not None and origin not in among):
            origin = row
            if not is_weight:
                self._by_values[values] = row
        self._by_object[id(given), values] = origin
        return origin
