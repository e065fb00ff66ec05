"""Report the loss scales of PyTorch's GradScaler, DeepSpeed and Megatron, and the end of a GradScaler's step."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from msprobe_core.record.backend import Observer
from msprobe_core.record.patching import patched, patched_in_place, subclasses
from msprobe_torch.calls.compiled_regions import is_tracing

ScaleOf = Callable[[Any], Any]
"""Gives the scale of the object that has just scaled a loss: a number, a tensor of one, or None."""


def _of_grad_scaler(scaler: Any) -> Any:
    return getattr(scaler, "_scale", None)  # `get_scale` would wait for the device


def _of_deepspeed(scaler: Any) -> Any:
    """Its optimizers have a scale of 1 where they scale nothing."""
    scale = getattr(scaler, "loss_scale", 1)
    return None if scale == 1 else scale


def _of_megatron(optimizer: Any) -> Any:
    first = (getattr(optimizer, "chained_optimizers", None) or [optimizer])[0]
    return getattr(getattr(first, "grad_scaler", None), "scale", None)


_DEEPSPEED_METHODS = (
    ("deepspeed.runtime.fp16.loss_scaler", "LossScalerBase", "scale_loss"),
    ("deepspeed.runtime.fp16.loss_scaler", "LossScalerBase", "backward"),
    ("deepspeed.runtime.fp16.fused_optimizer", "FP16_Optimizer", "backward"),
    ("deepspeed.runtime.fp16.unfused_optimizer", "FP16_UnfusedOptimizer", "backward"),
)


@contextmanager
def scalers_reported_to(observer: Observer) -> Iterator[None]:
    def scale(scale_of: ScaleOf, original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        scaled = original(scaler, *args, **kwargs)
        if not is_tracing() and (factor := scale_of(scaler)) is not None:
            observer.loss_scaled(factor)
        return scaled

    def update(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if not is_tracing():
            observer.loss_scale_updated()

    with ExitStack() as undo:
        for kind in subclasses(torch.amp.GradScaler):
            for name, around in (("scale", partial(scale, _of_grad_scaler)), ("update", update)):
                if name in vars(kind):
                    undo.enter_context(patched(kind, name, around))
        for module, class_name, name in _DEEPSPEED_METHODS:
            if hasattr(owner := _imported(module, class_name), name):
                undo.enter_context(patched(owner, name, partial(scale, _of_deepspeed)))
        if (owner := _imported("megatron.core.optimizer.optimizer", "MegatronOptimizer")) is not None:
            # The training loop has bound this method long before, as `config.grad_scale_func`.
            undo.enter_context(patched_in_place(owner.scale_loss, partial(scale, _of_megatron)))
        yield


def _imported(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)
