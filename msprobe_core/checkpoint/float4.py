"""4-bit floats, which are stored two to a byte with the first in the low bits."""

from dataclasses import dataclass

import numpy as np

from msprobe_core.checkpoint.weights import Computed, StoredWeight
from msprobe_core.numerics.dtypes import Array, numpy_dtype

_FLOAT4 = numpy_dtype("float4_e2m1fn")


@dataclass(frozen=True)
class _Unpacked(Computed):
    packed: StoredWeight

    def rows(self, start: int, count: int) -> Array:
        packed = self.packed.narrow(0, start, count).array()
        return np.stack([packed & 15, packed >> 4], axis=-1).view(_FLOAT4)


def unpacked(packed: StoredWeight) -> StoredWeight:
    """The values of a weight of bytes. Its last axis is twice as long."""
    shape = (*packed.shape[:-1], 2 * packed.shape[-1])
    row_bytes = 2 * packed.size // max(packed.shape[0], 1)
    return StoredWeight.stored(_Unpacked(row_bytes, packed), 0, _FLOAT4, shape)
