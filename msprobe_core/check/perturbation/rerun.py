"""One call of the running model, run again on copies of its arguments: as it was, and perturbed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from msprobe_core.check.calls.arguments import Arguments, TensorSlot
from msprobe_core.check.perturbation import changes
from msprobe_core.check.reference.operators import Function, Operators, OperatorTrial, Results
from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.backend import Args, Kwargs
from msprobe_core.record.values.nested import map_arguments


class Sensitivity(NamedTuple):
    """What a perturbation did to one output or gradient."""

    position: int
    before: Array
    change: changes.Change
    amplification: float


@dataclass
class PerturbedCall:
    trial: OperatorTrial
    operators: Operators
    dtype: str | None = None
    """The dtype of the call's first result, if the inputs must be cast as autocast would."""

    @classmethod
    def capture(
        cls, func: Function, args: Args, kwargs: Kwargs, host: Operators, operators_on: Callable[[str], Operators]
    ) -> tuple[PerturbedCall, dict[str, Any]] | None:
        """Copy the arguments to the host. Also gives the tensor of each slot; None if there is nothing to perturb."""
        tensors: dict[str, Any] = {}

        def slot(_: str, tensor: Any) -> TensorSlot:
            tensors[str(id(tensor))] = tensor
            return TensorSlot(str(id(tensor)))

        arguments = Arguments(*map_arguments(tuple(args), kwargs, host.tensors.type, slot), {})
        arrays = {path: array for path, tensor in tensors.items() if (array := host.array(tensor)) is not None}
        if len(arrays) < len(tensors) or not any(map(changes.is_perturbable, arrays.values())):
            return None
        device = max(map(host.device_of, tensors.values()), key=lambda device: device != "cpu")
        inputs = {path: array.copy() for path, array in arrays.items()}
        return cls(OperatorTrial(func, arguments, inputs), operators_on(device)), tensors

    def run(self, trial: OperatorTrial | None = None, operators: Operators | None = None) -> Results:
        # Each run starts from the same random state, and so draws the same numbers.
        with self.operators.isolated():
            return (trial or self.trial).run_as_recorded(operators or self.operators, self.dtype)

    def readings(self, mode: str, before: Results, host: Operators) -> list[Sensitivity]:
        """Perturb the call and compare each of its gradients, if it has any, or else each of its outputs."""
        after, input_change = self._perturbed(mode, before, host)
        readings = []
        for position, old, new in self.pairs(before, after):
            change = changes.compare(old, new, bool(self.trial.wanted), floored=mode != "no_change")
            if mode == "change_value":  # an op on single elements rightly gives the swapped result
                change = min(change, changes.compare(old, changes.change_value(new), bool(self.trial.wanted)))
            readings.append(
                Sensitivity(position, old, change, changes.amplification(change, old.dtype.name, input_change))
            )
        return readings

    def pairs(self, before: Results, after: Results) -> Iterator[tuple[int, Array, Array]]:
        wanted = self.trial.wanted
        olds, news = ([*map(run.gradients.get, wanted)] if wanted else run.outputs for run in (before, after))
        for position, (old, new) in enumerate(zip(olds, news)):
            if old is not None and new is not None and changes.is_perturbable(old) and old.shape == new.shape:
                yield position, old, new

    def _perturbed(self, mode: str, before: Results, host: Operators) -> tuple[Results, float]:
        """The results, and the relative change of the input."""
        trial = self.trial
        if mode in changes.CHANGES:
            path, array = next(item for item in trial.inputs.items() if changes.is_perturbable(item[1]))
            changed = np.asarray(changes.CHANGES[mode](array))
            after = self.run(replace(trial, inputs={**trial.inputs, path: changed}))
            return after, changes.compare(array, changed).relative
        if mode != "improve_precision":
            return self.run(operators=host if mode == "to_cpu" else None), 0.0
        if not any(
            array is not None and changes.is_half(array.dtype.name)
            for array in (*trial.inputs.values(), *before.outputs)
        ):
            return Results([]), 0.0
        with self.operators.isolated(), self.operators.without_autocast():
            return trial.run(self.operators, "float32"), 0.0
