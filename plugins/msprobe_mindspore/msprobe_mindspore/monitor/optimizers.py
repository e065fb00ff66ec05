"""Access to the optimizers of MindSpore and MindTorch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from mindspore import nn

from msprobe_core.monitor.access import Callback, OnGradient, OptimizerAccess, StatefulAccess, around
from msprobe_core.record.backend import HookManager, PassiveObserver

_MOMENTS = {"exp_avg": ("exp_avg", "moment1", "moments1"), "exp_avg_sq": ("exp_avg_sq", "moment2", "moments2")}


class _SummingAccess(OptimizerAccess):
    """A parameter's hook sees the gradient of one backward pass, so those of a step are added up here."""

    def __init__(self, optimizer: Any, hooks: HookManager) -> None:
        super().__init__(optimizer)
        self._hooks = hooks
        self._totals: dict[int, Any] = {}

    @contextmanager
    def accumulations(self, parameters: Sequence[Any], callback: OnGradient) -> Iterator[None]:
        autograd = self._hooks.autograd
        if autograd is None:
            yield
            return

        def arrived(parameter: Any, gradient: Any) -> None:
            key = id(parameter)
            with self._hooks.shield():
                self._totals[key] = autograd.add(self._totals[key], gradient) if key in self._totals else gradient
            callback(parameter, self._totals[key])

        with ExitStack() as undo:
            undo.callback(self._totals.clear)
            undo.enter_context(self._hooks.observe(PassiveObserver(), apis=False))  # hides the hooks from the compiler
            for parameter in parameters:
                if remove := autograd.watch_parameter(parameter, partial(arrived, parameter)):
                    undo.callback(remove)
            yield


class CellAccess(_SummingAccess):
    """MindSpore's optimizer is a Cell that is called with the gradients, in the order of its `parameters`."""

    def __init__(self, optimizer: Any, hooks: HookManager) -> None:
        super().__init__(optimizer, hooks)
        self._places = {id(parameter): index for index, parameter in enumerate(optimizer.parameters)}
        self._gradients: Sequence[Any] = ()
        self._steps_made: int | None = None

    def steps(self, before: Callback, after: Callback) -> AbstractContextManager[None]:
        def begin(gradients: Sequence[Any] = (), *_: Any, **__: Any) -> None:
            self._gradients = gradients
            if self._steps_made is None:  # read once, since a checkpoint may have set it
                counter = getattr(self.optimizer, "state_step", getattr(self.optimizer, "global_step", None))
                self._steps_made = 0 if counter is None else max(int(_number(counter)), 0)
            before()

        def end() -> None:
            self._gradients, self._steps_made = (), (self._steps_made or 0) + 1
            self._totals.clear()
            after()

        return around(self.optimizer, "__call__", begin, end)

    def gradient(self, parameter: Any) -> Any | None:
        place = self._places.get(id(parameter))
        return None if place is None or not self._gradients else self._gradients[place]

    def state(self, parameter: Any) -> Mapping[str, Any]:
        place = self._places.get(id(parameter))
        if place is None or not self._steps_made:
            return {}
        found = ((key, getattr(self.optimizer, name, None)) for key, names in _MOMENTS.items() for name in names)
        return {"step": self._steps_made, **{key: moments[place] for key, moments in found if moments is not None}}

    def groups(self) -> Mapping[int, Mapping[str, Any]]:
        optimizer = self.optimizer
        if not isinstance(optimizer, nn.Optimizer):
            groups = [{**group, "lr": _number(group["lr"])} for group in optimizer.param_groups]
            return {id(parameter): group for group in groups for parameter in group["params"]}
        shared: dict[str, Any] = {}
        if all(hasattr(optimizer, name) for name in ("beta1", "beta2", "eps")):
            shared = {"betas": (_number(optimizer.beta1), _number(optimizer.beta2)), "eps": _number(optimizer.eps)}
        rate = optimizer.get_lr()
        if optimizer.is_group_lr:
            return {key: {**shared, "lr": _number(rate[place])} for key, place in self._places.items()}
        shared["lr"] = _number(rate)
        return dict.fromkeys(self._places, shared)


class MindTorchAccess(_SummingAccess, StatefulAccess):
    def steps(self, before: Callback, after: Callback) -> AbstractContextManager[None]:
        def end() -> None:
            self._totals.clear()
            after()

        return super().steps(before, end)


def _number(value: Any) -> float:
    return float(value.asnumpy().item() if hasattr(value, "asnumpy") else value)
