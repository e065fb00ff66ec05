"""Run the target with golden modules in place of some of its own. Neither model is changed for that."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from msprobe_core.experiment.inputs import Inputs
from msprobe_core.experiment.models import LiveModel, cast
from msprobe_core.experiment.programs import Program
from msprobe_core.experiment.results.leaves import Leaves
from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.backend import Args, Kwargs
from msprobe_core.record.calls.module_tree import ModulePath
from msprobe_core.record.values import nested


class GoldenPartner(NamedTuple):
    """The golden module that can take the place of one of the target's."""

    module: Any
    dtype: str | None
    """That of its floating inputs, if it has any."""
    outputs: dict[str, str]
    """The path of each golden output, by that of the target's."""
    weights: dict[int, int]
    """The bytes of each parameter and buffer inside it, by id."""
    beside: Any
    """A tensor on its device."""


class HybridRun:
    """A kept module gets its inputs in the golden dtype, and its outputs go back to the target's."""

    def __init__(self, golden: LiveModel, partners: Mapping[str, GoldenPartner], leaves_autocast: bool) -> None:
        """`leaves_autocast` is for a target whose call may set a precision that the golden call does not."""
        self._golden, self._partners, self._leaves_autocast = golden, partners, leaves_autocast
        self._is_inside = False
        self.overflowed: str | None = None
        """The first module of the last run that gave NaN or +Inf, if that was watched."""

    def outputs(self, target: Program, kept: Collection[str], watches_overflow: bool = False) -> Leaves:
        self.overflowed, model = None, target.model

        def call(place: ModulePath, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
            if self._is_inside:
                return func(*args, **kwargs)
            if place.path in kept:
                output = self._call_kept(model, self._partners[place.path], func, args, kwargs)
            else:
                output = func(*args, **kwargs)
            if watches_overflow and self.overflowed is None and _has_overflowed(model, output):
                self.overflowed = place.path
            return output

        return target.drive(call, lambda forward: forward().read())

    def _call_kept(
        self, model: LiveModel, partner: GoldenPartner, func: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        """The target's module runs too: it fills the caches, and shows in what form its caller takes the outputs."""
        self._is_inside = True
        try:
            golden = self._call_golden(partner, Inputs((args, kwargs), [model.hooks]))
            output = func(*args, **kwargs)
        finally:
            self._is_inside = False

        def exchange(path: str, tensor: Any) -> Any:
            values = golden.get(partner.outputs.get(path, ""))
            if values is None:
                return tensor
            return model.experiments.substitute(tensor, values.reshape(tuple(tensor.shape)), lambda gradient: None)

        return nested.map_output(output, model.hooks.tensors.type, exchange)

    def _call_golden(self, partner: GoldenPartner, inputs: Inputs) -> dict[str, Array]:
        golden, tensors = self._golden, {}
        for key, given in inputs.tensors.items():
            values = given.values
            if partner.dtype is not None and "float" in values.dtype.name:
                values = cast(values, partner.dtype)
            tensors[key] = golden.experiments.tensor(values, partner.beside)
        (args, kwargs), _ = inputs.filled(tensors)
        advice = "It stood in for the target's module there. For a plan, the two must take the same arguments."
        precision = golden.experiments.without_autocast(partner.beside) if self._leaves_autocast else nullcontext()
        with golden.naming_failures(advice), precision:
            output = partner.module(*args, **kwargs)
        return golden.read_all(nested.output_tensors(output, golden.hooks.tensors.type))


def _has_overflowed(model: LiveModel, output: Any) -> bool:
    """A mask holds -Inf by design."""
    arrays = model.read_all(nested.output_tensors(output, model.hooks.tensors.type)).values()
    return any(not (values < np.inf).all() for values in arrays if "float" in values.dtype.name)
