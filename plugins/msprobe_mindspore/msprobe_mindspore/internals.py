"""MindSpore's executor and the memory of its tensors, which have no public interface."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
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
    if not _HAS_ADDRESSES or NativeTensor.device.__get__(tensor) != "CPU":
        return 0
    executor.sync()
    return NativeTensor._data_ptr(tensor)


def await_graph(tensor: Any) -> None:
    """Ops are queued, and until an in-place one has been dispatched its tensor shows the node that it had before."""
    NativeTensor.wait_pipeline(tensor)


@contextmanager
def dispatching_inline() -> Iterator[None]:
    """Dispatch ops on the calling thread. Handing each to other threads only costs time when each is awaited."""
    if not hasattr(executor, "disable_frontend_and_bprop_pipeline"):
        yield
        return
    executor.sync()
    was_inline = executor.disable_frontend_and_bprop_pipeline()
    try:
        yield
    finally:
        if not was_inline:
            executor.enable_frontend_and_bprop_pipeline()


def reduced_precision(device: str) -> dict[str, bool]:
    """Whether float32 matrix products and convolutions run in HF32 or TF32. The settings have no public getter."""
    conf = getattr(ms._c_expression, "AscendOpPrecisionConf", None)
    if device != "npu" or conf is None:
        return {} if device == "cpu" else {"tf32_conv": True}
    settings = conf.get_instance()  # each is "1", "0", or empty until it is set
    return {"tf32": settings.matmul_allow_hf32() == "1", "tf32_conv": settings.conv_allow_hf32() != "0"}


@contextmanager
def tracking(enabled: bool) -> Iterator[None]:
    """Switch gradients on or off. `grad` also clears a flag without which MindTorch's `backward` finds no graph."""
    before, flag = executor.enable_grad(), executor.grad_flag()
    executor.set_enable_grad(enabled)
    try:
        yield
    finally:
        executor.set_enable_grad(before)
        executor.set_grad_flag(flag)
