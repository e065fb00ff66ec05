"""MindSpore's executor and the memory of its tensors, which have no public interface."""

import sys
from typing import Any

import mindspore as ms


def compiler_module(name: str) -> Any:
    """One of the modules that moved from `mindspore.common` to `mindspore.graph`; None if neither has it."""
    return sys.modules.get(f"mindspore.graph.{name}") or sys.modules.get(f"mindspore.common.{name}")


executor: Any = compiler_module("api")._pynative_executor
NativeTensor: Any = ms.Tensor.__base__
"""The class behind `Tensor` and `Parameter`. Its methods are never replaced, by msprobe or by MindTorch."""

_HAS_ADDRESSES = all(hasattr(NativeTensor, name) for name in ("_data_ptr", "device", "stride"))


def host_address(tensor: Any) -> int:
    """Where the tensor's first element lies, once the queued ops have run; 0 if that is not in host memory."""
    if not _HAS_ADDRESSES:
        return 0
    executor.sync()
    return NativeTensor._data_ptr(tensor) if NativeTensor.device.__get__(tensor) == "CPU" else 0
