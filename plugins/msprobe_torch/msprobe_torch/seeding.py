"""`seed_all`: make two runs draw the same random numbers."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.utils._device import _device_constructors

from msprobe_core.record import dropout
from msprobe_core.record.backend import Args, Kwargs
from msprobe_core.record.patching import patched
from msprobe_core.record.seeding import reseeding, reseeding_host, seed_host
from msprobe_torch import npu
from msprobe_torch.calls.compiled_regions import is_tracing

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_DRAWS = {
    torch: "rand randn randint randperm rand_like randn_like randint_like normal bernoulli multinomial poisson",
    torch.Tensor: "normal_ uniform_ bernoulli_ random_ exponential_ cauchy_ geometric_ log_normal_"
    " bernoulli multinomial",
    functional: " ".join(_DROPOUTS),
}
_patches = ExitStack()  # what the last call changed in PyTorch; it holds for the process, as the seeds do


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False) -> None:
    """Seed Python, NumPy, PyTorch and its devices. A later call replaces this one's dropout and reseeding.

    `mode` selects deterministic algorithms. `rm_dropout` makes every dropout keep all its input. `is_enhanced` starts
    each random call from the seed, so that runs agree even if one of them draws more often.
    """
    seed_host(seed, mode, rm_dropout=rm_dropout, is_enhanced=is_enhanced)
    _patches.close()
    seed_generators(int(seed))
    if mode:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    if rm_dropout:
        _patches.enter_context(without_dropout())
    if is_enhanced:
        _device_constructors()  # PyTorch lists its factories once, for `set_default_device`: let it find the real ones
        _patches.enter_context(reseeding_host(seed))
        for owner, names in _DRAWS.items():
            _patches.enter_context(reseeding(owner, names.split(), partial(seed_generators, int(seed))))


@contextmanager
def without_dropout() -> Iterator[None]:
    with ExitStack() as patches:
        patches.enter_context(dropout.removal())
        for name in _DROPOUTS:
            trains_by_default = "alpha" not in name
            patches.enter_context(patched(functional, name, partial(_dropout_at_zero, trains_by_default)))
        patches.enter_context(patched(functional, "scaled_dot_product_attention", _attention_at_zero))
        for name in _RECURRENT:
            patches.enter_context(patched(torch._VF, name, _recurrent_at_zero))
        yield


def seed_generators(seed: int) -> None:
    torch.manual_seed(seed)
    if (driver := npu.driver()) is not None:
        driver.manual_seed_all(seed)


def random_functions() -> list[tuple[str, Any, Iterable[str]]]:
    _device_constructors()  # as in `seed_all`, before they are patched
    return [
        ("torch", torch, [*_DRAWS[torch].split(), "manual_seed"]),
        ("tensor", torch.Tensor, _DRAWS[torch.Tensor].split()),
        ("functional", functional, [*_DROPOUTS, "scaled_dot_product_attention"]),
    ]


def _dropout_at_zero(trains_by_default: bool, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    is_training = args[2] if len(args) > 2 else kwargs.get("training", trains_by_default)
    if is_training:
        _note(args[1] if len(args) > 1 else kwargs.get("p", 0.5))
    return _with_zero("p", 1, original, args, kwargs)


def _attention_at_zero(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _note(args[4] if len(args) > 4 else kwargs.get("dropout_p", 0.0))
    return _with_zero("dropout_p", 4, original, args, kwargs)


def _recurrent_at_zero(original: Callable[..., Any], /, *args: Any) -> Any:
    """The dropout between the layers is the kernel's only float argument, after their number and before the mode."""
    for place, rate in enumerate(args):
        if isinstance(rate, float) and args[place + 1]:
            for _ in range(args[place - 1] - 1):
                _note(rate)
    return original(*(0.0 if isinstance(arg, float) else arg for arg in args))


def _with_zero(name: str, position: int, original: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    if len(args) > position:
        return original(*args[:position], 0.0, *args[position + 1 :], **kwargs)
    return original(*args, **{**kwargs, name: 0.0})


def _note(rate: float) -> None:
    if not is_tracing():
        dropout.note_removed(rate)
