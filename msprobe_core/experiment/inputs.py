"""The inputs of an experiment. Each pass is given its own copy, so a cache among them starts the same every time."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from msprobe_core.errors import MsprobeError
from msprobe_core.experiment.state import objects
from msprobe_core.numerics.dtypes import Array, is_float
from msprobe_core.record.backend import Args, HookManager, Kwargs
from msprobe_core.record.values.nested import argument_tensors


class InputTensor(NamedTuple):
    """A tensor of any framework or a NumPy array, as the user gave it."""

    original: Any
    values: Array
    strides: tuple[int, ...]
    """In elements."""
    has_gradient: bool


class Inputs:
    def __init__(self, inputs: Any, backends: Sequence[HookManager]) -> None:
        """From a tuple of positional arguments, a mapping of keywords, or the only argument."""
        self._call: tuple[Args, Kwargs] = (inputs,), {}
        if isinstance(inputs, Mapping):
            self._call = (), dict(inputs)
        elif isinstance(inputs, tuple | list):
            self._call = tuple(inputs), {}
        self._backends = backends
        kinds = tuple(hooks.tensors.type for hooks in backends)

        def is_leaf(value: Any) -> bool:
            return isinstance(value, kinds) or any(hooks.is_module(value) for hooks in backends)

        # An array in an object of the program's own class stays an array, since that class expects one.
        direct = argument_tensors(*self._call, (np.ndarray, *kinds))
        paths = {id(value): path for path, value in direct.items() if _is_numeric(value)}
        self.tensors: dict[int, InputTensor] = {}
        """By the id of the original."""
        self.shared: dict[int, Any] = {}
        """What is not copied, such as a module, a random generator or an open file."""
        for value in objects.reachable(self._call, is_leaf):
            if id(value) in paths or isinstance(value, kinds):
                is_first = id(value) == next(iter(paths), None)
                self.tensors[id(value)] = self._read(value, paths.get(id(value), "inside an object"), is_first)
            elif is_leaf(value) or not _is_copied(value):
                self.shared[id(value)] = value

    def filled(self, tensors: Mapping[int, Any]) -> tuple[Args, Kwargs]:
        """A copy of the arguments, with these tensors in place of the originals."""
        try:
            return copy.deepcopy(self._call, {**self.shared, **tensors})
        except Exception as error:
            raise MsprobeError(
                f"`inputs` cannot be copied for each pass ({type(error).__name__}: {error}). Give the tensors as"
                " `inputs`, and build the other objects in `call=`."
            ) from None

    def _read(self, original: Any, path: str, is_first: bool) -> InputTensor:
        values, is_tracked = original, False
        for hooks in self._backends:
            if isinstance(original, hooks.tensors.type):
                values = hooks.tensors.to_numpy(original)
                is_tracked = hooks.tensors.describe(original).get("requires_grad", False)
        if values is None:
            raise MsprobeError(f"The tensor {path} of `inputs` has no values to read. Give a plain tensor.")
        # Whole numbers beside the main input are masks, labels or positions.
        is_data = is_float(values.dtype.name) and (is_first or not np.array_equal(values, np.rint(values)))
        strides = tuple(step // values.itemsize for step in values.strides)
        return InputTensor(original, values.copy(), strides, is_tracked or is_data)


def _is_numeric(value: Any) -> bool:
    return not isinstance(value, np.ndarray) or value.dtype.kind not in "OSUMm"


def _is_copied(value: Any) -> bool:
    if isinstance(value, (dict, np.ndarray, *objects.COLLECTIONS)):
        return True
    return bool(objects.instance_dict(value) or objects.slot_values(value))
