"""The observer of a traced step. It reads the model's inputs, the loss, and what each optimizer is given and does."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal

from msprobe_core.dump.entries import Entry
from msprobe_core.numerics.dtypes import canonical_dtype, roundoff
from msprobe_core.ops.traits import Trait, traits_of
from msprobe_core.record.backend import Api, Args, HookManager, Kwargs, PassiveObserver
from msprobe_core.record.calls.module_tree import ModuleTree, has_weights
from msprobe_core.record.guard import Guard
from msprobe_core.record.tracing.step_readings import Pending, StepReadings
from msprobe_core.record.values.encoder import tensors_in


@dataclass
class Arithmetic:
    """How finely and how smoothly a run computes. The ops of its first step show that."""

    roundoff: float = 0.0
    continuity: Literal["smooth", "nonsmooth", "jumps"] = "smooth"

    def note_dtype(self, dtype: str) -> None:
        self.roundoff = max(self.roundoff, roundoff(canonical_dtype(dtype)))


class Tracer(PassiveObserver):
    def __init__(self, hooks: HookManager, arithmetic: Arithmetic, on_failure: Callable[[Exception], None]) -> None:
        self.readings = StepReadings(hooks.tensors)
        self.guard = Guard(hooks, self._note_failure, active=True)
        self.tree = ModuleTree(hooks)
        self.finds_models = True
        self.has_stepped = False
        self._hooks, self._arithmetic, self._on_failure = hooks, arithmetic, on_failure
        self._thread = threading.get_ident()
        self._in_model = False
        self._optimizer: Any = None
        self._updated: list[str] | None = None
        self._loss_scale: Pending = None

    def call_module(self, module: Any, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if self._in_model or threading.get_ident() != self._thread:
            return func(*args, **kwargs)
        self._in_model = bool(self.guard.run(self._begin_model, module, (args, kwargs), sys._getframe(1)))
        try:
            return func(*args, **kwargs)
        finally:
            self._in_model = False

    def call_api(self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs, written: Any = None) -> Any:
        output = func(*args, **kwargs)
        if not self.guard.thread.busy and self._optimizer is None:
            self.guard.run(self._note_op, api, args, output)
        return output

    def call_collective(
        self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs, notes: Entry
    ) -> tuple[Any, Callable[[Any], None]]:
        if "computes_in" in notes:
            self._arithmetic.note_dtype(str(notes["computes_in"]))
        return super().call_collective(api, func, args, kwargs, notes)

    def loss_scaled(self, scale: Any) -> None:
        self.readings.is_scaled = True
        self._loss_scale = self.guard.run(self.readings.number, scale)

    def dropout_removed(self, rate: float | None) -> None:
        is_training = self._hooks.autograd is None or self._hooks.autograd.mark() is not None
        if rate and is_training:
            self.readings.dropout_rates.add(float(rate))

    def note_loss(self, loss: Any) -> None:
        if not self._in_backward():  # a checkpointed block runs a backward pass of its own
            self.guard.run(self.readings.add_loss, loss, self._loss_scale)

    @contextmanager
    def optimizer_step(self, optimizer: Any) -> Iterator[None]:
        if self._optimizer is not None:  # the first wraps this one
            yield
            return
        self._optimizer, self._updated, self.has_stepped = optimizer, None, True
        self.guard.run(self._begin_update)
        try:
            yield
        finally:
            self._optimizer = None
        self.guard.run(self.readings.end_update, self._updated or [])

    @contextmanager
    def optimizer_closure(self) -> Iterator[None]:
        optimizer, self._optimizer = self._optimizer, None
        try:
            yield
        finally:
            self._optimizer = optimizer
        if optimizer is not None and self._updated is None:
            self.guard.run(self._begin_update)

    def read_model_weights(self) -> None:
        """For a program whose optimizer is compiled or written by hand."""
        names = self.tree.parameters()
        for place in list(self.tree.places.values()):
            for weight in self._hooks.parameters(place.module()).values():
                self.readings.add_weight(names[id(weight)].path, weight)

    def _begin_update(self) -> None:
        if (update := self._hooks.pending_update(self._optimizer)) is not None:
            self._updated = self.readings.begin_update(update, self.tree.parameters())

    def _begin_model(self, module: Any, arguments: Any, caller: FrameType) -> bool:
        """False for a loss or a transform of the data. The batches of an evaluation are no part of the step."""
        if self._in_backward() or not has_weights(self._hooks, module):
            return False
        if self.finds_models and id(module) not in self.tree.places:
            self.tree.add_found(module, caller)
        self._loss_scale = None
        if self._hooks.autograd is None or self._hooks.autograd.mark() is not None:
            for tensor in self._tensors_in(arguments):
                self.readings.add_input(tensor)
        return True

    def _note_op(self, api: Api, args: Args, output: Any) -> None:
        traits, arithmetic = traits_of(api.name), self._arithmetic
        if api.facts.multiplies or api.facts.is_compiled:
            for tensor in self._tensors_in(output):
                arithmetic.note_dtype(self._hooks.tensors.describe(tensor)["dtype"])
        if traits & (Trait.CHOOSING | Trait.STEPPED | Trait.NONSMOOTH) or api.facts.is_compiled:
            autograd = self._hooks.autograd
            # A mask, a count of right answers and the clipping of gradients have no gradient themselves.
            if autograd is None or any(map(autograd.edges, self._tensors_in(args if self._in_model else output))):
                jumps = traits & (Trait.CHOOSING | Trait.STEPPED) or arithmetic.continuity == "jumps"
                arithmetic.continuity = "jumps" if jumps else "nonsmooth"

    def _tensors_in(self, value: Any) -> list[Any]:
        return [tensor for _, tensor in tensors_in(self._hooks.tensors, value)]

    def _in_backward(self) -> bool:
        return self._hooks.autograd is not None and self._hooks.autograd.in_backward()

    def _note_failure(self, error: Exception) -> None:
        self.readings.has_lost = True
        self._on_failure(error)
