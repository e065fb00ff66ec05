"""Read MindSpore's tensors without changing them."""

from typing import Any

import mindspore as ms
import numpy as np

from msprobe_core.dump.entries import Entry
from msprobe_core.numerics.dtypes import Array, canonical_dtype, numpy_dtype
from msprobe_core.numerics.summary import NATIVE_KINDS, Detail, summarise_memory
from msprobe_core.record.backend import Tensors
from msprobe_mindspore.internals import NativeTensor, host_address


class MindSporeTensors(Tensors):
    type = NativeTensor

    def describe(self, tensor: Any) -> Entry:
        entry = {"type": "mindspore.Tensor", "dtype": str(tensor.dtype), "shape": tuple(tensor.shape)}
        if isinstance(tensor, ms.Parameter):  # at level L1 nothing else tells a weight from an activation
            entry["requires_grad"] = tensor.requires_grad
        return entry

    def summarise(self, tensor: Any) -> Any:
        return self.read(tensor)[1]

    def read(self, tensor: Any) -> tuple[Entry, Any]:
        return self.read_in_detail(tensor, Detail.NONE)

    def read_in_detail(self, tensor: Any, detail: Detail) -> tuple[Entry, Any]:
        entry = self.describe(tensor)
        if 0 in entry["shape"]:
            return entry, None
        kind = NATIVE_KINDS.get(canonical_dtype(entry["dtype"]))
        if kind is not None and (address := host_address(tensor)):
            summary = summarise_memory(address, kind, entry["shape"], tuple(NativeTensor.stride(tensor)), detail)
            if summary is not None:
                return entry, summary
        return entry, self._summarise_on_host(tensor, detail)

    def to_numpy(self, tensor: Any) -> Array | None:
        if tensor.dtype is ms.bfloat16:  # `asnumpy` fails for it under NumPy 2, and else gives a dtype of its own
            return np.frombuffer(tensor.get_bytes(), numpy_dtype("bfloat16")).reshape(tuple(tensor.shape))
        array = tensor.asnumpy()
        return array if array.dtype.kind in "biufc" else None

    def describe_other(self, value: Any) -> Entry | None:
        return {"type": "mindspore.dtype", "value": str(value)} if isinstance(value, ms.dtype.Type) else None
