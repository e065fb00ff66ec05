"""What `msprobe doctor --device` runs in PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.summary import Detail, Summary
from msprobe_torch import npu
from msprobe_torch.accelerator.summaries import DeviceSummaries
from msprobe_torch.check.operators import TorchOperators

_CLASSES = 64


class _Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(_CLASSES, 64)
        self.norm = nn.LayerNorm(64)
        self.qkv = nn.Linear(64, 192, bias=False)
        self.mlp = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))
        self.head = nn.Linear(64, _CLASSES)

    def forward(self, ids: Any) -> Any:
        x = self.embed(ids)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        x = x + nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return self.head(x + self.mlp(x)).flatten(0, 1)


def _decoder() -> tuple[nn.Module, Any]:
    return _Decoder(), torch.randint(_CLASSES, (2, 32))


def _cnn() -> tuple[nn.Module, Any]:
    layers = [nn.Conv2d(3, 32, 3, bias=False), nn.BatchNorm2d(32), nn.SiLU(), nn.Conv2d(32, 32, 3), nn.SiLU()]
    return nn.Sequential(*layers, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(288, _CLASSES)), torch.randn(8, 3, 16, 16)


_MODELS = {"CNN": _cnn, "decoder": _decoder}


class TorchTrial:
    dtypes = ("float32", "float16", "bfloat16", "int64", "int32", "int8", "bool")
    models = tuple(_MODELS)

    def __init__(self, device: str) -> None:
        self._operators = TorchOperators(device)
        self._summaries = DeviceSummaries()
        self.device = self._operators.device
        module = torch.get_device_module(self.device)
        name = module.get_device_name(self.device) if hasattr(module, "get_device_name") else None
        versions = {"torch": torch.__version__, "CUDA": torch.version.cuda, "torch_npu": npu.driver() and npu.version()}
        self.description = ", ".join(filter(None, [name, *(f"{k} {v}" for k, v in versions.items() if v)]))

    def summarise(self, array: Array, transposed: bool) -> Summary:
        tensor = self._operators.tensor(array, array.dtype.name)
        return self._summaries.fetch([self._summaries.begin(tensor.T if transposed else tensor, Detail.ROWS)])[0]

    def train(self, model: str, device: str, around: Callable[[Any], AbstractContextManager[Any]]) -> list[Array]:
        torch.default_generator.manual_seed(0)
        module, inputs = _MODELS[model]()
        labels = torch.randint(_CLASSES, (len(module(inputs)),))
        module, inputs, labels = module.to(device), inputs.to(device), labels.to(device)
        weights = list(module.parameters())
        optimizer = torch.optim.SGD(weights, lr=0.1, foreach=False)
        with _deterministic(), around(module):
            loss = nn.functional.cross_entropy(module(inputs), labels)
            loss.backward()
            optimizer.step()
        results: list[Any] = [loss, *(weight.grad for weight in weights), *weights]
        return [result.detach().cpu().numpy() for result in results]


@contextmanager
def _deterministic() -> Iterator[None]:
    """So that any bit that changes is the recorder's doing."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])
