"""What a backend provides for experiments: changing a value on its way through a model, and changing a weight."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

from msprobe_core.numerics.dtypes import Array

OnGradient = Callable[[Any], Array | None]
"""Takes a gradient, and returns the values to pass back in its place; None passes it on."""
SavedCall = Callable[[], AbstractContextManager[tuple[Any, Any]]]
"""Each use sets the call's modes, and gives new copies of its positional and keyword arguments."""
Stage = Literal["graph capture", "backward graph", "code generator"]


class Compiler(ABC):
    """A compiler with the settings that a user gave it."""

    @abstractmethod
    def compile(self, module: Any, last_stage: Stage = "code generator") -> Callable[..., Any]:
        """A function that calls the module, compiled no further than `last_stage`. The module is not changed."""

    @abstractmethod
    def save_call(self, args: Any, kwargs: Any) -> SavedCall:
        """Keep the arguments as they are now, outside the autograd graph, and modes such as autocast."""


class Experiments(ABC):
    """Arrays may be read-only, strided and of any dtype; a tensor that is made of one has its own memory."""

    generator_types: tuple[type, ...] = ()
    """The framework's random generators. Each has `get_state` and `set_state`."""

    @abstractmethod
    def tensor(self, values: Array, beside: Any = None) -> Any:
        """A tensor of the array's dtype, on the device of the tensor `beside`."""

    @abstractmethod
    def substitute(self, tensor: Any, values: Array, on_gradient: OnGradient) -> Any:
        """A new tensor like `tensor` with these values. Its gradient flows to `tensor`, through `on_gradient`."""

    @abstractmethod
    def write(self, weight: Any, values: Array) -> None:
        """Set the values of a parameter or buffer, which keeps its dtype and its identity."""

    @abstractmethod
    def differentiate(
        self, run: Callable[..., Any], inputs: Sequence[Any], parameters: Sequence[Any]
    ) -> Sequence[Any | None]:
        """The gradients of the scalar `run(*inputs)` for the inputs and then the parameters; None where there is none.

        `run` returns None if there is nothing to differentiate. Gradients that the parameters hold stay as they are.
        """

    def backward_passes(self, run: Callable[..., Iterator[Any]], inputs: Sequence[Any]) -> None:
        """Differentiate the first scalar of `run(*inputs)`, and the further ones if one forward pass can serve them.

        Only what lies between them and the inputs need run. The caller sees the gradients through `substitute`.
        """
        self.differentiate(lambda *tracked: next(run(*tracked)), inputs, ())

    def as_module(self, model: Any) -> Any:
        """A module that runs an exported program of this framework. Anything else is returned as it is."""
        return model

    def call_outermost(self, module: Any, isolated: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """Run `isolated`, which stands for the program's call of a module on these arguments."""
        return isolated()

    def overwrite(self, tensor: Any, source: Any) -> None:
        """Copy `source` into `tensor` as an in-place op does, so that gradients follow."""
        tensor.copy_(source)

    def preserving(self, model: Any) -> AbstractContextManager[Any]:
        """Leaving it restores the framework's own state, such as its global random generators."""
        return nullcontext()

    def hold(self, tensor: Any) -> Callable[[], None]:
        """A function that restores all of the tensor but its values, such as its shape and its gradient."""
        return lambda: None

    def is_writable(self, tensor: Any) -> bool:
        """Whether `write` can give it any values. A sparse or an expanded tensor cannot take them."""
        return True

    def laid_out(self, tensor: Any, strides: Sequence[int], original: Any) -> Any:
        """A contiguous tensor's values, laid out like `original`: an array or any tensor, with these strides."""
        return tensor

    def tracking(self) -> AbstractContextManager[Any]:
        """Meanwhile gradients are tracked, even if the program has turned them off."""
        return nullcontext()

    def can_differentiate(self, parameter: Any) -> bool:
        """False for a parameter that was made for inference only, so that no graph may hold it."""
        return True

    def seed(self, seed: int) -> None:
        """Seed the framework's generators."""
        return

    def without_dropout(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def without_autocast(self, beside: Any) -> AbstractContextManager[Any]:
        """Meanwhile ops on the device of the tensor `beside`, or on the host if it is None, keep their dtypes."""
        return nullcontext()

    def constants(self, module: Any) -> Collection[str]:
        """The names of the module's buffers that its code computes, and that no checkpoint holds."""
        return ()

    @contextmanager
    def uncompiled(self, model: Any) -> Iterator[Sequence[tuple[Any, Compiler]]]:
        """Meanwhile the model's compiled modules run eagerly. Gives each with its compiler."""
        yield ()
