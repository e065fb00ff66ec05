"""Change the result of one kernel, below every Python API: no op, setting or weight gives the fault away."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

KERNELS = (
    "addmm", "mm", "bmm", "convolution", "native_layer_norm", "native_batch_norm", "gelu", "silu", "tanh", "relu",
    "_softmax", "_scaled_dot_product_flash_attention_for_cpu", "embedding", "add", "mul",
)  # fmt: skip


def _noise(like):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0))


def _few_tokens(x, size):
    """Two rows, such as tokens, get noise."""
    rows = torch.arange(x.shape[:-1].numel()).view(*x.shape[:-1], 1)
    return torch.where((rows == rows.numel() // 3) | (rows == rows.numel() - 2), x * (1 + size * _noise(x)), x)


CHANGES = {
    "factor": lambda x, size: x * (1 + size),
    "offset": lambda x, size: x + size * x.square().mean().sqrt(),
    "noise": lambda x, size: x * (1 + size * _noise(x)),
    "few tokens": _few_tokens,
}


class Site(NamedTuple):
    module: str
    kernel: str
    number: int
    """Among the calls of that kernel while the module runs."""


class _Intercept(TorchDispatchMode):
    def __init__(self, on_result):
        super().__init__()
        self._on_result = on_result

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            result = function(*args, **(kwargs or {}))
            first = result[0] if isinstance(result, tuple) else result
            kernel = function.overloadpacket.__name__
            if kernel not in KERNELS or not first.is_floating_point():
                return result
            first = self._on_result(kernel, first)
            return (first, *result[1:]) if isinstance(result, tuple) else first


def find_sites(model, run):
    """Those whose result is an activation: it has many rows, and no mask's fill values."""
    sites, running = [], []

    def note(kernel, result):
        path, counts = running[-1]
        if result.shape[:-1].numel() >= 16 and result.numel() >= 1024 and result.min() > -1e4:
            sites.append(Site(path, kernel, counts[kernel]))
        for _, counts in running:
            counts[kernel] += 1
        return result

    with ExitStack() as stack:
        for path, module in model.named_modules():
            stack.enter_context(module.register_forward_pre_hook(lambda *_, at=path: running.append((at, Counter()))))
            stack.enter_context(module.register_forward_hook(lambda *_: running.pop() and None))
        with _Intercept(note):
            run()
    return list(dict.fromkeys(sites))


@contextmanager
def planted(model, site, kind, size):
    module = model.get_submodule(site.module)
    forward = module.forward

    def faulty(*args, **kwargs):
        counts = Counter()

        def change(kernel, result):
            counts[kernel] += 1
            if (kernel, counts[kernel] - 1) == site[1:]:
                return torch.empty_like(result).copy_(CHANGES[kind](result.float(), size))
            return result

        with _Intercept(change):
            return forward(*args, **kwargs)

    module.forward = faulty
    try:
        yield
    finally:
        del module.forward
