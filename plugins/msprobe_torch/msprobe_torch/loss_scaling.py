"""Report what a GradScaler does: the scale of the loss, and the end of each step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from msprobe_core.record.backend import Observer
from msprobe_core.record.patching import patched, subclasses
from msprobe_torch.compiled import is_tracing


@contextmanager
def scalers_reported_to(observer: Observer) -> Iterator[None]:
    def scale(original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        scaled = original(scaler, *args, **kwargs)
        if not is_tracing() and getattr(scaler, "_scale", None) is not None:  # `get_scale` would wait for the device
            observer.loss_scaled(scaler._scale)
        return scaled

    def update(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if not is_tracing():
            observer.loss_scale_updated()

    with ExitStack() as undo:
        for kind in subclasses(torch.amp.GradScaler):
            for name, around in (("scale", scale), ("update", update)):
                if name in vars(kind):
                    undo.enter_context(patched(kind, name, around))
        yield
