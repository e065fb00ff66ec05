"""Which float32 ops run with fewer bits: in TF32, in an NPU's HF32, or in bfloat16 on a processor."""

import os
from typing import Any

import torch

from msprobe_torch import npu

# The values of torch_npu's `CubeMathType` that round float32: ALLOW_FP32_DOWN_PRECISION, USE_FP16 and USE_HF32.
_REDUCED_CUBE_MATH = (1, 2, 3)
_AMPERE = (8, 0)


def autocast_dtype() -> str | None:
    """The dtype to which autocast takes matrix products now, if it is on."""
    for device in ("cuda", "npu", "cpu") if npu.driver() else ("cuda", "cpu"):
        if torch.is_autocast_enabled(device):
            return str(torch.get_autocast_dtype(device)).removeprefix("torch.")
    return None


def reduced_precision(device: str) -> dict[str, bool]:
    """For matrix products, convolutions and recurrent layers. Only the first default to all bits on an accelerator."""
    found: tuple[Any, ...]
    if device == "npu":
        matmul, conv = (getattr(npu.driver(), op, None) for op in ("matmul", "conv"))
        found = _is_npu_matmul_reduced(matmul), getattr(conv, "allow_hf32", True), False
    elif device == "cuda" and not _cuda_has_tf32():
        found = False, False, False
    elif device == "cuda":
        cudnn = torch.backends.cudnn
        conv, rnn = (_setting(cudnn, op) or ("tf32" if cudnn.allow_tf32 else "ieee") for op in ("conv", "rnn"))
        matmul = _setting(torch.backends.cuda, "matmul") or _matmul_precision()
        found = matmul in ("tf32", "bf16"), cudnn.enabled and conv == "tf32", cudnn.enabled and rnn == "tf32"
    else:
        mkldnn = torch.backends.mkldnn
        settings = _setting(mkldnn, "matmul") or _matmul_precision(), _setting(mkldnn, "conv"), _setting(mkldnn, "rnn")
        found = tuple(setting == "bf16" and torch.ops.mkldnn._is_mkldnn_bf16_supported() for setting in settings)
    return dict(zip(("tf32", "tf32_conv", "tf32_rnn"), map(bool, found)))


def _is_npu_matmul_reduced(matmul: Any) -> bool:
    """`cube_math_type` overrides `allow_hf32` once it is set. Its float16 has as many digits as TF32."""
    cube_math = getattr(matmul, "cube_math_type", None)
    if cube_math is None:
        return bool(getattr(matmul, "allow_hf32", False))
    return int(cube_math) in _REDUCED_CUBE_MATH


def _cuda_has_tf32() -> bool:
    """Whatever PyTorch's switches say, NVIDIA's libraries use none before Ampere, or with their override at 0."""
    if torch.version.hip:
        return True
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    return not torch.cuda.is_initialized() or torch.cuda.get_device_capability() >= _AMPERE


def _setting(backend: Any, op: str) -> str | None:
    try:
        return str(getattr(backend, op).fp32_precision)
    except (AttributeError, AssertionError):  # before PyTorch 2.9
        return None


def _matmul_precision() -> str | None:
    return {"high": "tf32", "medium": "bf16"}.get(torch.get_float32_matmul_precision())
