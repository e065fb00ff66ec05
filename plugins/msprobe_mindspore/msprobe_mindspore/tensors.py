"""Read MindSpore's tensors without changing them."""

import logging
from typing import Any

import mindspore as ms
import numpy as np

from msprobe_core.dump.entries import Entry
from msprobe_core.numerics.dtypes import Array, canonical_dtype, numpy_dtype
from msprobe_core.record.backend import Tensors

log = logging.getLogger("msprobe")


class MindSporeTensors(Tensors):
    type = ms.Tensor

    def describe(self, tensor: Any) -> Entry:
        return {"type": "mindspore.Tensor", "dtype": str(tensor.dtype), "shape": tensor.shape}

    def to_numpy(self, tensor: Any) -> Array | None:
        if tensor.dtype == ms.bfloat16:  # `asnumpy` needs a NumPy 1 for it, and gives a dtype of MindSpore's own
            return np.frombuffer(tensor.get_bytes(), numpy_dtype("bfloat16")).reshape(tensor.shape)
        array = tensor.asnumpy()
        return array if array.dtype.kind in "biufc" else None

    def describe_other(self, value: Any) -> Entry | None:
        return {"type": "mindspore.dtype", "value": str(value)} if isinstance(value, ms.dtype.Type) else None
