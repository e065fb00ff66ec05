"""Report the steps of optimizers, through PyTorch's global step hooks."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from msprobe_core.record.backend import Args, Kwargs, Observer, Update, Weight, WeightGroup
from msprobe_torch.calls.compiled_regions import is_tracing
from msprobe_torch.training.master_weights import Master, masters_of


@dataclass
class _OptimizerStep:
    optimizer: Any
    frame: FrameType
    awaits_closure: bool
    reports: ExitStack = field(default_factory=ExitStack)


class OptimizerSteps:
    """One pair of hooks serves all observers, so that one may leave while PyTorch is iterating over its hooks."""

    def __init__(self) -> None:
        self._observers: list[Observer] = []
        self._hooks = ExitStack()
        self.open_steps: list[_OptimizerStep] = []

    @contextmanager
    def reported_to(self, observer: Observer) -> Iterator[None]:
        if not self._observers:
            self._hooks.enter_context(register_optimizer_step_pre_hook(self._before))
            self._hooks.enter_context(register_optimizer_step_post_hook(self._after))
        self._observers.append(observer)
        for step in self.open_steps:  # recording has begun in the step's closure
            step.reports.enter_context(observer.optimizer_step(step.optimizer))
        try:
            yield
        finally:
            self.end_failed_steps()
            self._observers.remove(observer)
            if not self._observers:
                self._hooks.close()
                while self.open_steps:
                    self.open_steps.pop().reports.close()

    def pending_update(self, optimizer: Any) -> Update | None:
        if any(step.optimizer is optimizer and step.awaits_closure for step in self.open_steps):
            return None
        masters = _masters_around(optimizer)
        groups = [
            WeightGroup(group, [weight for held in group["params"] for weight in _weights_in(optimizer, held, masters)])
            for group in optimizer.param_groups
        ]
        # GradScaler leaves both to a fused optimizer: to divide by the scale, and to skip the step after an overflow.
        return Update(groups, getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None))

    def end_failed_steps(self) -> None:
        """No hook runs after a step that raised. Its frame is then no longer running."""
        while self.open_steps and not _is_running(self.open_steps[-1].frame):
            self.open_steps.pop().reports.__exit__(RuntimeError, RuntimeError("the step raised"), None)

    def _before(self, optimizer: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        if is_tracing():
            return None
        self.end_failed_steps()
        closure: Any = args[1] if len(args) > 1 else kwargs.get("closure")
        step = _OptimizerStep(optimizer, sys._getframe(1), awaits_closure=callable(closure))
        self.open_steps.append(step)
        for observer in list(self._observers):
            step.reports.enter_context(observer.optimizer_step(optimizer))
        if not step.awaits_closure:
            return None
        closure = partial(self._run_closure, step, closure)
        return ((args[0], closure, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": closure})

    def _run_closure(self, step: _OptimizerStep, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        reported = list(self._observers)
        with ExitStack() as reports:
            for observer in reported:
                reports.enter_context(observer.optimizer_closure())
            loss = closure(*args, **kwargs)
            step.awaits_closure = False
            for observer in self._observers:
                if observer not in reported:  # recording has begun meanwhile
                    reports.enter_context(observer.optimizer_closure())
        return loss

    def _after(self, *_: Any) -> None:
        if not is_tracing() and self.open_steps:
            self.end_failed_steps()
            self.open_steps.pop().reports.close()


def _masters_around(optimizer: Any) -> dict[int, list[Master]]:
    """By the id of their holder. Nothing but the stack leads from an optimizer to the one that wraps it."""
    by_holder: dict[int, list[Master]] = {}
    for frame, _ in traceback.walk_stack(None):
        is_method = frame.f_code.co_varnames[:1] == ("self",) and "step" in frame.f_code.co_name
        wrapper = frame.f_locals.get("self") if is_method else None
        if getattr(wrapper, "__dict__", {}).get("optimizer") is optimizer:
            for master in masters_of(wrapper):
                by_holder.setdefault(id(master.holder), []).append(master)
            break
    return by_holder


def _weights_in(optimizer: Any, held: Any, masters: dict[int, list[Master]]) -> list[Weight]:
    gradient, state = held.grad, _state_of(optimizer, held)
    if id(held) not in masters:
        return [Weight(held, gradient, held, state)]
    weights = []
    for master in masters[id(held)]:
        own_gradient = None if gradient is None else master.part_of(gradient)
        own_state = {name: master.part_of(kept) if kept.shape == held.shape else kept for name, kept in state.items()}
        weights.append(Weight(master.part_of(held), own_gradient, master.parameter, own_state))
    return weights


def _state_of(optimizer: Any, held: Any) -> dict[str, Any]:
    state = optimizer.state.get(held)
    kept = state.items() if isinstance(state, dict) else ()
    return {name: value for name, value in kept if isinstance(value, torch.Tensor) and str(name).isidentifier()}


def _is_running(wanted: FrameType) -> bool:
    return any(frame is wanted for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
