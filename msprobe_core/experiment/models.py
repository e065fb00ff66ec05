"""A model in memory, whichever framework it is written in."""

import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from msprobe_core.errors import MsprobeError
from msprobe_core.numerics.dtypes import Array, canonical_dtype, numpy_dtype
from msprobe_core.plugins import Plugins
from msprobe_core.record.backend import Args, HookManager, Kwargs
from msprobe_core.record.calls.module_tree import named_modules
from msprobe_core.record.detection import is_mindtorch
from msprobe_core.record.isolation.isolator import experiments_of
from msprobe_core.record.isolation.nested import map_arguments


class Weight(NamedTuple):
    """A parameter or a buffer, under one of its names."""

    name: str
    tensor: Any
    module: Any
    is_buffer: bool


class Inputs(NamedTuple):
    """The arguments of a call, with arrays for tensors."""

    args: Args
    kwargs: Kwargs


class Frameworks:
    """The backends of the frameworks that the program has imported."""

    def __init__(self) -> None:
        self.plugins = Plugins()
        packages = sys.modules.keys() - ({"torch"} if is_mindtorch() else set())
        backends = self.plugins.backends().values()
        self._hooks: list[HookManager] = [backend.create() for backend in backends if backend.package in packages]

    def model(self, module: Any, role: str) -> "LiveModel":
        hooks = next((hooks for hooks in self._hooks if hooks.is_module(module)), None)
        if hooks is None:
            raise MsprobeError(
                f"The {role} model must be a module of PyTorch or MindSpore, not {type(module).__name__}. If it is one,"
                " run `msprobe doctor` to see whether its backend is installed."
            )
        return LiveModel(hooks, module, role)

    def inputs(self, inputs: Any) -> Inputs:
        """From a tuple of positional arguments, a mapping of keywords, or the only argument."""
        args = () if isinstance(inputs, Mapping) else tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
        kwargs = dict(inputs) if isinstance(inputs, Mapping) else {}
        for hooks in self._hooks:

            def to_array(path: str, tensor: Any, hooks: HookManager = hooks) -> Array:
                values = hooks.tensors.to_numpy(tensor)
                if values is None:
                    raise MsprobeError(f"The tensor {path} of `inputs` has no values to read. Give a plain tensor.")
                return values

            args, kwargs = map_arguments(args, kwargs, hooks.tensors.type, to_array)
        return Inputs(args, kwargs)


class LiveModel:
    def __init__(self, hooks: HookManager, module: Any, role: str) -> None:
        self.hooks, self.module, self.role = hooks, module, role
        self.experiments = experiments_of(hooks)
        self.paths = {id(inner): path for path, inner in named_modules(hooks, module)}

    def weights(self) -> list[Weight]:
        """In the order of their definitions."""
        found: dict[str, Weight] = {}
        for path, module in named_modules(self.hooks, self.module):
            for is_buffer, state in enumerate((self.hooks.parameters(module), self.hooks.buffers(module))):
                for key, tensor in state.items():
                    name = f"{path}.{key}" if path else key
                    found[name] = Weight(name, tensor, module, bool(is_buffer))
        return list(found.values())

    def parameters(self) -> list[Any]:
        return list({id(weight.tensor): weight.tensor for weight in self.weights() if not weight.is_buffer}.values())

    def read(self, tensor: Any) -> Array | None:
        return self.hooks.tensors.to_numpy(tensor)

    def dtype_of(self, tensor: Any) -> str:
        return canonical_dtype(self.hooks.tensors.describe(tensor)["dtype"])

    def arguments(self, inputs: Inputs) -> tuple[Args, Kwargs]:
        """As new tensors of this framework, beside the model's first weight and, if floating, in its dtype."""
        floating = [tensor for tensor in self.parameters() if "float" in self.dtype_of(tensor)]
        first = next((tensor for tensor in floating if len(tensor.shape) > 1), next(iter(floating), None))
        made: dict[int, Any] = {}

        def convert(path: str, values: Array) -> Any:
            if values.dtype.kind in "OSU":
                return values
            if id(values) not in made:
                is_cast = first is not None and "float" in values.dtype.name
                made[id(values)] = self.experiments.tensor(
                    cast(values, self.dtype_of(first)) if is_cast else values, first
                )
            return made[id(values)]

        return map_arguments(*inputs, np.ndarray, convert)

    def snapshot(self) -> list[tuple[Any, Array]]:
        tensors = {id(weight.tensor): weight.tensor for weight in self.weights()}.values()
        return [(tensor, values.copy()) for tensor in tensors if (values := self.read(tensor)) is not None]

    @contextmanager
    def restoring(self, snapshot: Sequence[tuple[Any, Array]]) -> Iterator[None]:
        """Leaving it brings back the snapshot's values, the modes and the random state."""
        states = random.getstate(), np.random.get_state()
        try:
            with self.experiments.preserving(self.module):
                yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            for tensor, values in snapshot:
                now = self.read(tensor)
                if now is not None and now.shape == values.shape and not np.array_equal(_bits(now), _bits(values)):
                    self.experiments.write(tensor, values)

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


def _bits(values: Array) -> Array:
    return values.view(f"u{values.itemsize}") if values.itemsize <= 8 else values
