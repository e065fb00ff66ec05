"""A model in memory, whichever framework it is written in."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from msprobe_core.errors import MsprobeError
from msprobe_core.experiment.inputs import Inputs
from msprobe_core.experiment.outputs_only import FunctionRunner
from msprobe_core.experiment.runner import Runner
from msprobe_core.experiment.state.interrupts import Interrupts, deferring_interrupts
from msprobe_core.experiment.state.snapshot import ModelSnapshot
from msprobe_core.numerics.dtypes import Array, canonical_dtype, numpy_dtype, roundoff
from msprobe_core.numerics.masks import FILL
from msprobe_core.plugins import Plugins
from msprobe_core.record.backend import Args, HookManager, Kwargs
from msprobe_core.record.calls.module_tree import named_modules
from msprobe_core.record.isolation.isolator import experiments_of

_COARSE_STEP = 0.25  # a position or a timestep that a cast moves this far is another one


class LiveWeight(NamedTuple):
    """A parameter or a buffer, under one of its names."""

    name: str
    tensor: Any
    module: Any
    is_buffer: bool


class Frameworks:
    """The backends of the frameworks that the program has imported."""

    def __init__(self) -> None:
        self.plugins = Plugins()
        self._backends = list(self.plugins.backends().values())
        imported = (backend for backend in self._backends if backend.is_imported())
        self._hooks: list[HookManager] = [backend.create() for backend in imported if backend.create is not None]

    def runner(self, model: Any) -> Runner | None:
        """None unless it is a runner, or a backend has one for it."""
        if isinstance(model, Runner):
            return model
        offers = (backend.runner(model) for backend in self._backends if backend.runner is not None)
        return next((runner for runner in offers if runner is not None), None)

    def function(self, model: Any, inputs: Inputs) -> Runner | None:
        """None unless it can be called, and is neither a module nor a class."""
        is_function = callable(model) and not isinstance(model, type)
        if not is_function or any(hooks.is_module(model) for hooks in self._hooks):
            return None
        return FunctionRunner(model, inputs, self._hooks)

    def as_module(self, model: Any) -> Any:
        """The model itself, unless it is a program that its backend can run as modules."""
        for hooks in self._hooks:
            if hooks.experiments is not None:
                model = hooks.experiments.as_module(model)
        return model

    def model(self, module: Any, role: str) -> "LiveModel":
        hooks = next((hooks for hooks in self._hooks if hooks.is_module(module)), None)
        if isinstance(module, str | os.PathLike):
            raise MsprobeError(
                f"No installed backend takes {module}, the {role} model. Give a model, or install the backend for"
                " such files: `msprobe doctor` lists the installed ones."
            )
        if hooks is None:
            raise MsprobeError(
                f"The {role} model must be a module of PyTorch or MindSpore, not {type(module).__name__}. If it is one,"
                " run `msprobe doctor` to see whether its backend is installed."
            )
        return LiveModel(hooks, module, role)

    def inputs(self, inputs: Any) -> Inputs:
        return Inputs(inputs, self._hooks)


class LiveModel:
    def __init__(self, hooks: HookManager, module: Any, role: str) -> None:
        self.hooks, self.module, self.role = hooks, module, role
        self.experiments = experiments_of(hooks)
        self.paths = {id(inner): path for path, inner in named_modules(hooks, module)}

    def weights(self) -> list[LiveWeight]:
        """In the order of their definitions."""
        found: dict[str, LiveWeight] = {}
        for path, module in named_modules(self.hooks, self.module):
            for is_buffer, state in enumerate((self.hooks.parameters(module), self.hooks.buffers(module))):
                for key, tensor in state.items():
                    name = f"{path}.{key}" if path else key
                    found[name] = LiveWeight(name, tensor, module, bool(is_buffer))
        return list(found.values())

    def named_parameters(self) -> dict[str, Any]:
        """Each under the first of its names."""
        first: dict[int, LiveWeight] = {}
        for weight in self.weights():
            if not weight.is_buffer:
                first.setdefault(id(weight.tensor), weight)
        return {weight.name: weight.tensor for weight in first.values()}

    def parameters(self) -> list[Any]:
        return list(self.named_parameters().values())

    def read(self, tensor: Any) -> Array | None:
        return self.hooks.tensors.to_numpy(tensor)

    def read_all(self, tensors: Mapping[str, Any]) -> dict[str, Array]:
        """Copies of the values of those that have any."""
        arrays = {path: self.read(tensor) for path, tensor in tensors.items() if tensor is not None}
        return {path: values.copy() for path, values in arrays.items() if values is not None and values.size}

    def dtype_of(self, tensor: Any) -> str:
        return canonical_dtype(self.hooks.tensors.describe(tensor)["dtype"])

    def arguments(self, inputs: Inputs) -> tuple[Args, Kwargs]:
        return inputs.filled(self.input_tensors(inputs))

    def input_tensors(self, inputs: Inputs, keeps_large: bool = False) -> dict[int, Any]:
        """As new tensors of this framework, beside the model's first weight and, if floating, in its dtype.

        With `keeps_large`, those that the dtype is too coarse for are in float32.
        """
        first, tensors = self._first_weight(), {}
        for key, given in inputs.tensors.items():
            values = given.values
            if first is not None and "float" in values.dtype.name:
                dtype = self.dtype_of(first)
                values = cast(values, "float32" if keeps_large and _is_too_large(values, dtype) else dtype)
            tensor = self.experiments.tensor(values, first)
            tensors[key] = self.experiments.laid_out(tensor, given.strides, given.original)
        return tensors

    def has_large_inputs(self, inputs: Inputs) -> bool:
        first = self._first_weight()
        floating = (given.values for given in inputs.tensors.values() if "float" in given.values.dtype.name)
        return first is not None and any(_is_too_large(values, self.dtype_of(first)) for values in floating)

    def _first_weight(self) -> Any:
        floating = [tensor for tensor in self.parameters() if "float" in self.dtype_of(tensor)]
        matrices = (tensor for tensor in floating if len(self.hooks.tensors.describe(tensor)["shape"]) > 1)
        return next(matrices, next(iter(floating), None))

    def snapshot(self) -> ModelSnapshot:
        return ModelSnapshot(self.hooks, [self.module])

    @contextmanager
    def restoring(self, snapshot: ModelSnapshot) -> Iterator[Interrupts]:
        """Leaving it restores the snapshot and the framework's random state. Ctrl-C waits for that."""
        with deferring_interrupts() as interrupts, self.experiments.preserving(self.module):
            try:
                yield interrupts
            finally:
                snapshot.restore()

    @contextmanager
    def naming_failures(self, advice: str) -> Iterator[None]:
        """An exception of the model becomes a message with the innermost module that was running."""
        try:
            yield
        except MsprobeError:
            raise
        except Exception as error:
            frame, where = error.__traceback__, ""
            while frame is not None:
                module = frame.tb_frame.f_locals.get("self")
                if id(module) in self.paths:
                    where = f" in {self.paths[id(module)] or type(module).__name__}"
                frame = frame.tb_next
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}".rstrip(".: ")
            raise MsprobeError(f"The {self.role} model failed{where} ({reason}). {advice}") from error


def cast(values: Array, dtype: str) -> Array:
    """A finite value stays finite, as a mask's fill value must."""
    with np.errstate(over="ignore"):
        result = values.astype(numpy_dtype(dtype))
    if (infinite := np.isinf(result)).any():
        overflowed = infinite & np.isfinite(values)
        result[overflowed] = np.sign(result[overflowed]) * ml_dtypes.finfo(result.dtype).max
    return result


def _is_too_large(values: Array, dtype: str) -> bool:
    if roundoff(dtype) <= roundoff("float32"):
        return False
    ordinary = values[np.isfinite(values) & (values > FILL)].astype(np.float32)
    return bool((np.abs(cast(ordinary, dtype).astype(np.float32) - ordinary) >= _COARSE_STEP).any())
