"""The observers through which module calls are isolated, in a recorded step or outside one."""

import sys
from collections.abc import Callable
from typing import Any

from msprobe_core.dump.isolation import write_isolation
from msprobe_core.record.backend import Args, Kwargs, PassiveObserver, Tensors
from msprobe_core.record.calls.module_tree import ModulePath, ModuleTree
from msprobe_core.record.calls.observer import CallObserver
from msprobe_core.record.calls.stacks import Stacks
from msprobe_core.record.isolation.golden import GoldenRun
from msprobe_core.record.isolation.isolator import Isolator
from msprobe_core.record.isolation.matching import Matcher
from msprobe_core.record.step import StepRecording

Around = Callable[[ModulePath, Callable[..., Any], Args, Kwargs], Any]


class AroundModules(PassiveObserver):
    """Routes the calls of a tree's modules through `around(place, func, args, kwargs)`."""

    def __init__(self, tree: ModuleTree, around: Around, finds_models: bool = False) -> None:
        self._tree, self._around, self._finds_models = tree, around, finds_models
        self.depth = 0

    def call_module(self, module: Any, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if self._finds_models and not self.depth and id(module) not in self._tree.places:
            self._tree.add_found(module, sys._getframe(1))
        place = self._tree.places.get(id(module))
        if place is None:
            return func(*args, **kwargs)
        self.depth += 1
        try:
            return self._around(place, func, args, kwargs)
        finally:
            self.depth -= 1


class IsolatingObserver(CallObserver):
    """Records each module with the golden inputs, and with its outputs as it computed them."""

    def __init__(
        self, isolator: Isolator, recording: StepRecording, tree: ModuleTree, stacks: Stacks, finds_models: bool
    ) -> None:
        super().__init__(recording, tree, stacks, finds_models)
        self._isolator = isolator
        self._around = AroundModules(tree, isolator.call, finds_models)

    def call_module(self, module: Any, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        record = super().call_module
        is_outermost = not self._recording.thread.calls
        in_range = self.token_range is None or max(self.model_calls - (not is_outermost), 0) in self.token_range
        if self._recording.guard.thread.busy or not in_range:
            return record(module, func, args, kwargs)
        return self._around.call_module(
            module, lambda *args, **kwargs: record(module, func, args, kwargs), args, kwargs
        )

    def loss_scaled(self, scale: Any) -> None:
        super().loss_scaled(scale)
        self._isolator.stated_loss_scale = self._recording.guarded(_number, scale, self._recording.hooks.tensors)

    def detach(self) -> None:
        super().detach()
        self._isolator.stop_watching()
        self._recording.guarded(write_isolation, self._recording.writer.folder, self._isolator.isolation())


def _number(scale: Any, tensors: Tensors) -> float:
    """An isolated run waits for its device anyway."""
    values = tensors.to_numpy(scale) if isinstance(scale, tensors.type) else None
    return float(scale if values is None else values.item())


def isolator_for(recording: StepRecording, golden: GoldenRun) -> Isolator:
    recording.writer.header["isolated"] = True
    return Isolator(recording.hooks, golden, Matcher(golden, recording.hooks), recording.guarded, golden.stand_in)
