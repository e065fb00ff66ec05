"""What a backend adds to its hook manager for the monitor: access to optimizers and gradient buffers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from msprobe_core.record.backend import HookManager
from msprobe_core.record.patching import patched

Callback = Callable[[], None]
OnGradient = Callable[[Any, Any], None]
"""Takes a parameter and its gradient so far."""


class OptimizerAccess(ABC):
    """Reads one optimizer. Where a tensor is split across ranks, it gives this rank's part and never communicates."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    @abstractmethod
    def steps(self, before: Callback, after: Callback) -> AbstractContextManager[None]:
        """Call back on each side of every step. In `before`, the gradients are final."""

    @abstractmethod
    def accumulations(self, parameters: Sequence[Any], callback: OnGradient) -> AbstractContextManager[None]:
        """Call back each time that a gradient has grown, before any reduction across ranks."""

    @abstractmethod
    def gradient(self, parameter: Any) -> Any | None:
        """The gradient that the step is about to use."""

    @abstractmethod
    def state(self, parameter: Any) -> Mapping[str, Any]:
        """Adam's `exp_avg`, `exp_avg_sq` and `step`, as far as they exist."""

    @abstractmethod
    def groups(self) -> Mapping[int, Mapping[str, Any]]:
        """The `lr`, `betas` and `eps` of each parameter that the optimizer holds, by the parameter's id."""

    def weight(self, parameter: Any) -> Any:
        """The parameter's values."""
        return parameter

    def master(self, parameter: Any) -> Any | None:
        """The copy that the optimizer updates: `parameter` if it keeps none, and None if another rank has all of it."""
        return parameter

    def has_loss_scaler(self) -> bool:
        """Whether the step that is about to run is one that a loss scaler may skip from within."""
        return False

    def is_replicated(self, parameter: Any) -> bool:
        """Whether each data-parallel rank updates a whole copy of its own."""
        return True


class StatefulAccess(OptimizerAccess):
    """For an optimizer shaped like PyTorch's: `step()`, `param_groups`, `state`, and gradients on the parameters."""

    @staticmethod
    def fits(optimizer: Any) -> bool:
        return all(hasattr(optimizer, name) for name in ("step", "state", "param_groups"))

    def steps(self, before: Callback, after: Callback) -> AbstractContextManager[None]:
        return around(self.optimizer, "step", lambda *_, **__: before(), after)

    def gradient(self, parameter: Any) -> Any | None:
        return attached_gradient(parameter)

    def state(self, parameter: Any) -> Mapping[str, Any]:
        return self.optimizer.state.get(parameter, {})

    def groups(self) -> Mapping[int, Mapping[str, Any]]:
        return {id(parameter): group for group in self.optimizer.param_groups for parameter in group["params"]}


class Framework(ABC):
    """The rest of what differs between frameworks."""

    math: Any
    """A namespace with PyTorch's `cumsum`, `div`, `log`, `ones_like`, `sign`, `sin`, `softmax`, `tril`, `where`."""

    @abstractmethod
    def optimizer(self, optimizer: Any, hooks: HookManager) -> OptimizerAccess | None:
        """None if this is no optimizer."""

    @abstractmethod
    def floats(self, tensor: Any) -> Any:
        """This rank's values in at least float32, outside the autograd graph."""

    @abstractmethod
    def ranks(self, group: Any) -> list[int]:
        """The global ranks of a process group."""

    def local(self, tensor: Any) -> Any:
        """This rank's part of a distributed tensor."""
        return tensor

    def replica_group(self, model: Any) -> Any | None:
        """The data-parallel group, if the model's wrapper knows it."""
        return None

    def is_training(self, module: Any) -> bool:
        return bool(module.training)

    def memory(self, parameter: Any) -> Hashable:
        """Equal for parameters that are one piece of memory."""
        return id(parameter)

    def full_precision(self, tensor: Any) -> AbstractContextManager[Any]:
        """Suspends automatic mixed precision on the tensor's device."""
        return nullcontext()


def attached_gradient(parameter: Any) -> Any | None:
    """Megatron's `main_grad` where there is one, else `grad`."""
    gradient = getattr(parameter, "main_grad", None)
    return parameter.grad if gradient is None else gradient


@contextmanager
def around(optimizer: Any, method: str, before: Callable[..., None], after: Callback) -> Iterator[None]:
    """Call back on each side of one object's method. `before` gets the arguments."""
    # A scheduler may have put its own wrapper on the instance, which does not pass through the class.
    on_instance = method in vars(optimizer)

    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not on_instance and args[0] is not optimizer:
            return original(*args, **kwargs)
        before(*args[not on_instance :], **kwargs)
        result = original(*args, **kwargs)
        after()
        return result

    with patched(optimizer if on_instance else type(optimizer), method, call):
        yield
