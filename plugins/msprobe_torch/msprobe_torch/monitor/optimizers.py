"""Access to PyTorch's own optimizers, and to those of wrappers that are built on them."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch

from msprobe_core.monitor.access import Callback, OnGradient, StatefulAccess
from msprobe_torch.monitor import buffers
from msprobe_torch.training.autograd import with_main_grad


class TorchAccess(StatefulAccess):
    def steps(self, before: Callback, after: Callback) -> AbstractContextManager[None]:
        if isinstance(self.optimizer, torch.optim.Optimizer):
            return _step_hooks(self.optimizer, before, after)
        return super().steps(before, after)

    @contextmanager
    def accumulations(self, parameters: Sequence[Any], callback: OnGradient) -> Iterator[None]:
        with ExitStack() as undo:
            sharded = [parameter for parameter in parameters if buffers.is_distributed(parameter)]
            in_fsdp = undo.enter_context(buffers.before_reduce_scatter(sharded, callback))
            for parameter in parameters:
                undo.enter_context(buffers.after_accumulation(parameter, partial(_accumulated, callback, in_fsdp)))
            yield

    def has_loss_scaler(self) -> bool:
        return hasattr(self.optimizer, "found_inf")  # GradScaler sets it for the step of a fused optimizer

    def is_replicated(self, parameter: Any) -> bool:
        # Megatron marks the weights of experts, which have data-parallel groups of their own.
        return not buffers.is_sharded(parameter) and getattr(parameter, "allreduce", True)


def _accumulated(callback: OnGradient, in_fsdp: set[int], parameter: Any) -> None:
    """Megatron's own hook has yet to add `grad` to `main_grad`, and may then start the reduction at once."""
    gradient = with_main_grad(parameter, parameter.grad)
    if gradient is not None and id(parameter) not in in_fsdp:
        callback(parameter, gradient)


@contextmanager
def _step_hooks(optimizer: Any, before: Callback, after: Callback) -> Iterator[None]:
    outermost: FrameType | None = None

    def begin(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal outermost
        frame = sys._getframe(1)
        if outermost is not None and any(outer is outermost for outer, _ in traceback.walk_stack(frame)):
            return None  # a subclass is calling `super().step()`
        outermost = frame
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": _then_once(kwargs["closure"], before)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], _then_once(args[1], before), *args[2:]), kwargs
        before()
        return None

    def end(*_: Any) -> None:
        nonlocal outermost
        if sys._getframe(1) is outermost:
            outermost = None
            after()

    with optimizer.register_step_pre_hook(begin), optimizer.register_step_post_hook(end):
        yield


def _then_once(closure: Callable[[], Any], action: Callback) -> Callable[[], Any]:
    """With a closure, the gradients exist only once the step has called it."""
    pending = [action]

    def call() -> Any:
        loss = closure()
        if pending:
            pending.pop()()
        return loss

    return call
