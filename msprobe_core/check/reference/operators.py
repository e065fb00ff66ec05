"""What a backend provides so that its ops can be run again, and the one way in which the core runs them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from msprobe_core.check.calls.arguments import Arguments, DType, TensorSlot
from msprobe_core.errors import MsprobeError
from msprobe_core.numerics.dtypes import Array, canonical_dtype, is_float
from msprobe_core.record.values.nested import flatten

if TYPE_CHECKING:
    from msprobe_core.plugins import Plugins
    from msprobe_core.record.backend import Tensors

Function = Callable[..., Any]
Seeds = Callable[[list[Any]], Sequence[Any]]
"""Takes the parts of a result and gives the gradient of each, or None."""


class Operators(ABC):
    """Runs one framework's ops on one device."""

    tensors: Tensors
    device: str

    @abstractmethod
    def find(self, prefix: str, op: str, defaults: Mapping[str, Any]) -> Function | None:
        """The op that a record names. The name is untrusted: anything but an op on tensors gives None."""

    @abstractmethod
    def tensor(self, array: Array, dtype: str, like: Any = None) -> Any:
        """A new tensor with a copy of the values, on this device or on that of the tensor `like`."""

    @abstractmethod
    def dtype(self, name: str) -> Any:
        """The framework's dtype of a canonical name."""

    @abstractmethod
    def convert(self, tensor: Any, dtype: str, like: Any = None) -> Any:
        """A differentiable copy in another dtype, on this device or on that of the tensor `like`."""

    @abstractmethod
    def assign(self, target: Any, source: Any) -> None:
        """Write values into a tensor, as an in-place op does."""

    @abstractmethod
    def differentiate(self, func: Function, inputs: list[Any], seeds: Seeds) -> tuple[list[Any], list[Any]]:
        """The parts of `func(*inputs)`, which is a list, and then the gradient of each input, or None.

        The gradients that the last autograd node produced may follow those: they are what mindstudio-probe records.
        """

    def isolated(self) -> AbstractContextManager[Any]:
        """Work inside it tracks no gradients and leaves the random state as it was."""
        return nullcontext()

    def device_of(self, tensor: Any) -> str:
        return self.device

    def without_autocast(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def random_state(self) -> bytes:
        """Changes whenever an op draws random numbers; empty if that cannot be told."""
        return b""

    def compile_just_in_time(self) -> None:
        """Have the device compile its kernels for each shape, if it can."""
        return

    def dtype_of(self, tensor: Any) -> str:
        return canonical_dtype(self.tensors.describe(tensor)["dtype"])

    def array(self, value: Any) -> Array | None:
        return self.tensors.to_numpy(value) if isinstance(value, self.tensors.type) else None


def parse_device(device: str) -> tuple[str, str]:
    """The kind and the index, which may be empty. A bare number is an index of the kind `auto`."""
    kind, _, index = device.partition(":")
    return ("auto", device) if device.isdigit() else (kind, index)


def load_operators(plugins: Plugins, framework: str, device: str) -> Operators:
    """The device `auto` is the framework's accelerator if it has one. This imports the framework."""
    for registry in reversed(plugins.api_registries(framework)):
        if registry.operators is not None:
            return registry.operators(device)
    raise MsprobeError(f"No installed backend runs the ops of {framework!r}. Run `msprobe doctor` to see the backends.")


@dataclass(frozen=True)
class PartlyDefined:
    """The definition of an op that may leave the last rows of its results, and of their gradients, unwritten."""

    func: Function
    computed_rows: Callable[..., Mapping[int, int]]
    """Takes the op's arguments, with arrays for tensors. Gives the count of written rows, by a tensor's length."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)


@dataclass
class Results:
    outputs: list[Array | None]
    """One for each part of the result; None where that is no tensor."""
    gradients: dict[str, Array] = field(default_factory=dict)
    """By slot, and as `node.0` and so on for those of the last autograd node."""


@dataclass
class OperatorTrial:
    """A call that is ready to be made."""

    func: Function
    arguments: Arguments
    inputs: dict[str, Array]
    """By slot."""
    wanted: list[str] = field(default_factory=list)
    """The slots whose gradients are wanted."""
    incoming: Callable[[int, tuple[int, ...], str], Array | None] = lambda index, shape, dtype: None
    """Gives the gradient of a part of the result from its index, shape and dtype."""

    def with_gradients(self, wanted: list[str], incoming: Mapping[int, Array]) -> OperatorTrial:
        """The same call with a backward pass. `incoming` has the gradients of its results, by index."""

        def find(index: int, shape: tuple[int, ...], dtype: str) -> Array | None:
            return incoming[index].reshape(shape) if index in incoming else None

        return replace(self, wanted=wanted, incoming=find)

    def run(self, operators: Operators, floats: str | None = None) -> Results:
        """Make the call on copies of the inputs. With `floats`, every real floating-point dtype becomes that one."""

        def retyped(name: str) -> str:
            return floats if floats and "float" in name else name

        tensors = {path: operators.tensor(array, retyped(array.dtype.name)) for path, array in self.inputs.items()}

        def call(*tracked: Any) -> list[Any]:
            given = {**tensors, **dict(zip(self.wanted, tracked))}

            def resolve(value: Any) -> Any:
                if isinstance(value, TensorSlot):
                    return given[value.path]
                if isinstance(value, DType):
                    return operators.dtype(retyped(value.name))
                return operators.device

            args, kwargs = self.arguments.fill(resolve)
            result = self.func(*args, **kwargs)
            return list(flatten(args[:1] if result is None else result))  # `x[i] = y` has its result in `x`

        def seed(index: int, part: Any) -> Any:
            if not isinstance(part, operators.tensors.type) or not is_float(dtype := operators.dtype_of(part)):
                return None
            gradient = self.incoming(index, tuple(part.shape), dtype)
            return None if gradient is None else operators.tensor(gradient, dtype, part)

        if not self.wanted:
            return Results(list(map(operators.array, call())))
        parts, gradients = operators.differentiate(
            call, [tensors[path] for path in self.wanted], lambda parts: [seed(*item) for item in enumerate(parts)]
        )
        keys = [*self.wanted, *(f"node.{index}" for index in range(len(gradients)))]
        found = {key: array for key, array in zip(keys, map(operators.array, gradients)) if array is not None}
        return Results(list(map(operators.array, parts)), found)

    def run_as_recorded(self, operators: Operators, dtype: str | None) -> Results:
        """Make the call so that its first result has the float `dtype`, casting the inputs if autocast must have."""
        if dtype is None or all(array.dtype.name == dtype for array in self.floats().values()):
            return self.run(operators)
        try:
            results = self.run(operators)
            if any(array is not None and array.dtype.name == dtype for array in results.outputs[:1]):
                return results
        except (RuntimeError, TypeError):  # the op wants its inputs in one dtype
            pass
        return self.run(operators, dtype)

    def with_defined_rows(self, tested: Array, expected: Array) -> Array:
        """`tested`, with the expected values in the rows that the op leaves unwritten."""
        if not isinstance(self.func, PartlyDefined) or tested.shape != expected.shape or not tested.ndim:
            return tested
        args, kwargs = self.arguments.fill(
            lambda value: self.inputs[value.path] if isinstance(value, TensorSlot) else value
        )
        rows = self.func.computed_rows(*args, **kwargs).get(len(tested), len(tested))
        return np.concatenate([tested[:rows], expected[rows:].astype(tested.dtype)])

    def floats(self) -> dict[str, Array]:
        return {path: array for path, array in self.inputs.items() if "float" in array.dtype.name}
