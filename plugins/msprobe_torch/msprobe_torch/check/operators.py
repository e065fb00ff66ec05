"""Run PyTorch's ops again, on the CPU, CUDA or an NPU."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch

from msprobe_core.check.reference.operators import Function, Operators, Seeds, parse_device
from msprobe_core.errors import MsprobeError
from msprobe_core.numerics.dtypes import Array, numpy_dtype
from msprobe_core.record.detection import is_mindtorch
from msprobe_torch.check.attention import attention_elsewhere, attention_gradients_elsewhere
from msprobe_torch.check.lookup import find_op
from msprobe_torch.values.tensors import TorchTensors

_STAND_INS = {"npu_fusion_attention": attention_elsewhere, "npu_fusion_attention_grad": attention_gradients_elsewhere}


class TorchOperators(Operators):
    def __init__(self, device: str) -> None:
        if is_mindtorch():
            raise MsprobeError("Here `import torch` gives MindTorch, not PyTorch.")
        self.tensors = TorchTensors()
        self.device = _choose_device(device)
        self._type = torch.device(self.device).type

    def find(self, prefix: str, op: str, defaults: Mapping[str, Any]) -> Function | None:
        if prefix == "NPU" and self._type != "npu":
            return _STAND_INS.get(op)
        func = find_op(prefix, op)
        return partial(_with_out_tensors, func) if func is not None and op.startswith("npu_apply_adam") else func

    def tensor(self, array: Array, dtype: str, like: Any = None) -> Any:
        copy = np.array(array, numpy_dtype(dtype), order="C")
        if not copy.size:
            return torch.empty(copy.shape, dtype=self.dtype(dtype), device=self._device_of(like))
        # NumPy's bfloat16 and float8 are not PyTorch's, so the bytes are handed over.
        host = torch.from_numpy(copy.reshape(-1).view(np.uint8)).view(self.dtype(dtype)).reshape(copy.shape)
        return host.detach().to(self._device_of(like))

    def dtype(self, name: str) -> Any:
        if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
            raise TypeError(f"PyTorch has no dtype {name}")
        return dtype

    def convert(self, tensor: Any, dtype: str, like: Any = None) -> Any:
        return tensor.to(self._device_of(like), self.dtype(dtype), copy=True)

    def assign(self, target: Any, source: Any) -> None:
        target.copy_(source)

    def differentiate(self, func: Function, inputs: list[Any], seeds: Seeds) -> tuple[list[Any], list[Any]]:
        of_last_node: list[Any] = []
        with torch.enable_grad():
            parts = func(*(tensor.requires_grad_().clone() for tensor in inputs))  # a leaf cannot be written to
            pairs = [pair for pair in zip(parts, seeds(parts)) if pair[1] is not None and pair[0].requires_grad]
            if not pairs:
                return parts, []
            outputs, incoming = zip(*pairs)
            for output, seed in pairs:  # where one output feeds another, its recorded gradient has that share already
                output.register_hook(lambda _, seed=seed: seed)
            outputs[0].grad_fn.register_hook(lambda gradients, _: of_last_node.extend(gradients))
            gradients = torch.autograd.grad(outputs, inputs, incoming, allow_unused=True)
        return parts, [*gradients, *of_last_node]

    @contextmanager
    def isolated(self) -> Iterator[None]:
        module = getattr(torch, self._type)
        devices = [module.current_device()] if self._type != "cpu" and hasattr(module, "get_rng_state") else []
        with torch.no_grad(), torch.random.fork_rng(devices, device_type=self._type if devices else "cuda"):
            yield

    def device_of(self, tensor: Any) -> str:
        return str(tensor.device)

    def without_autocast(self) -> AbstractContextManager[Any]:
        stack = ExitStack()
        for kind in filter(torch.is_autocast_enabled, {"cpu", self._type}):
            stack.enter_context(torch.autocast(kind, enabled=False))
        return stack

    def random_state(self) -> bytes:
        return bytes(torch.get_rng_state().numpy())

    def compile_just_in_time(self) -> None:
        if self._type == "npu":
            import_module("torch_npu").npu.set_compile_mode(jit_compile=True)

    def _device_of(self, like: Any) -> Any:
        return self.device if like is None else like.device


def _choose_device(wanted: str) -> str:
    kind, index = parse_device(wanted)
    if kind == "auto":
        kind = "npu" if _has_npu() else "cuda" if torch.cuda.is_available() else "cpu"
    if kind == "cpu":
        return kind
    device = f"{kind}:{index}" if index else kind
    try:
        if kind == "npu":
            import_module("torch_npu")
        torch.empty(1, device=device)
    except (ImportError, RuntimeError, AssertionError) as error:
        raise MsprobeError(f"The device {device} cannot be used ({error}). Choose another with -d.") from None
    return device


def _has_npu() -> bool:
    try:
        return bool(import_module("torch_npu").npu.is_available())
    except ImportError:
        return False


def _with_out_tensors(op: Function, *args: Any, **kwargs: Any) -> Any:
    """`torch_npu` takes an Adam update's state as `out`, and the dispatcher as three keywords."""
    return op(*args, **dict(zip(("var", "m", "v"), kwargs.pop("out", ()))), **kwargs)
