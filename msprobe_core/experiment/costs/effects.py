"""Each module's effect. Only the golden model is differentiated, so the target needs no gradients."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from msprobe_core.compare.combine.isolation import module_of
from msprobe_core.compare.combine.layers import Layer
from msprobe_core.dump.isolation import Boundary
from msprobe_core.dump.records import Dump
from msprobe_core.errors import MsprobeError
from msprobe_core.experiment.costs.outputs import GoldenOutput
from msprobe_core.experiment.costs.own_errors import OwnError
from msprobe_core.experiment.costs.probing import Probes
from msprobe_core.experiment.models import LiveModel
from msprobe_core.experiment.programs import Program
from msprobe_core.experiment.results.leaves import LeafFinder, Leaves
from msprobe_core.experiment.results.seeds import projection
from msprobe_core.numerics.dtypes import numpy_dtype
from msprobe_core.record.backend import Args, Kwargs
from msprobe_core.record.calls.module_tree import ModulePath, named_modules
from msprobe_core.record.isolation.golden import GoldenRun
from msprobe_core.record.values import nested

log = logging.getLogger("msprobe")

Effects = dict[str, float | None]
"""Of the modules that have an own error. None where no gradient tells."""


def estimate_effects(
    golden: Program, run: GoldenRun, errors: list[OwnError], outputs: list[GoldenOutput], of_target: Leaves
) -> Effects:
    """`of_target` has the outputs of the target as it is."""
    effects: Effects = dict.fromkeys(error.module for error in errors)
    spoilt = {error.module for error in errors if not np.isfinite(error.difference).all()}
    finite = [error for error in errors if error.module not in spoilt]
    if finite and outputs:
        try:
            with golden.model.experiments.tracking(), np.errstate(all="ignore"):
                effects |= _GradientTaps(golden.model, run, finite, Probes(outputs, finite, of_target)).probe(golden)
        except MsprobeError as error:
            log.warning("msprobe: layers() has no `effect`. %s", error)
    return effects


def effect_rows(target: LiveModel, dump: Dump, boundaries: list[Boundary], effects: Effects) -> list[Layer]:
    """One for each of the target's modules, whether or not it ran and has a partner."""
    paired = {module_of(boundary.maker) for boundary in boundaries if boundary.maker and not boundary.discrete}
    effects = dict.fromkeys(paired, 0.0) | effects | dict.fromkeys(_overflowing(dump, boundaries), 1.0)
    called, rows = {call.module for call in dump.calls if call.kind == "module"}, []
    for path, module in named_modules(target.hooks, target.module):
        kind, hooks = type(module).__name__, target.hooks
        if path not in called and any(hooks.children(module)) and not hooks.parameters(module):
            rows.append(Layer(path, kind=kind, basis="isolated", effect=0.0))  # a list of layers computes nothing
        else:
            rows.append(Layer(path, None, kind=kind, basis="unpaired", effect=effects.get(path)))
    return rows


def _overflowing(dump: Dump, boundaries: list[Boundary]) -> set[str]:
    """The innermost modules that make NaN or Inf of finite inputs, if that reaches a value that should be finite."""
    if all(boundary.error != 1 for boundary in boundaries if not (boundary.is_gradient or boundary.discrete)):
        return set()
    modules = (call for call in dump.calls if call.kind == "module" and not call.is_backward)
    spoilt = [call for call in modules if any(leaf.nonfinite for leaf in call.tensors("output"))]
    first = [call for call in spoilt if not any(leaf.nonfinite for leaf in call.tensors("input", "kwargs"))]
    around = {outer for call in first for outer in call.ancestors()}
    return {call.module for call in first if call not in around}


class _GradientTaps:
    """Hands the golden model's gradient at each boundary to the probes."""

    def __init__(self, model: LiveModel, run: GoldenRun, errors: list[OwnError], probes: Probes) -> None:
        self._model, self._probes = model, probes
        self._errors: dict[str, list[OwnError]] = defaultdict(list)
        for error in errors:
            self._errors[error.boundary.golden_row].append(error)
        self._dtypes = sorted({run.leaves[row].dtype for row in self._errors})
        self._zeros: dict[str, Any] = {}
        """By dtype. Adding one gives a value a gradient, even if the weights are frozen."""
        self._calls: Counter[str] = Counter()

    def probe(self, golden: Program) -> dict[str, float]:
        while not self._probes.are_enough():  # a backend may need a forward pass for each probe
            before = self._probes.count
            golden.drive(self._call, self._differentiate)
            if self._probes.count == before:
                raise MsprobeError(f"The {self._model.hooks.framework} backend ran no backward pass.")
        return self._probes.effects()

    def _differentiate(self, forward: Callable[[], LeafFinder]) -> None:
        model = self._model

        def scalars(*zeros: Any) -> Iterator[Any]:
            self._zeros, self._calls = dict(zip(self._dtypes, zeros)), Counter()
            outputs = forward().tensors()
            for seeds in self._probes:
                yield projection(model, outputs, seeds)

        inputs = [model.experiments.tensor(np.zeros((), numpy_dtype(dtype))) for dtype in self._dtypes]
        with model.naming_failures("That was in a backward pass of that model, which the estimate needs."):
            model.experiments.backward_passes(scalars, inputs)

    def _call(self, place: ModulePath, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        kind, record = self._model.hooks.tensors.type, f"{place.label}.forward.{self._calls[place.label]}"
        self._calls[place.label] += 1
        args, kwargs = nested.map_arguments(args, kwargs, kind, partial(self._tap, record, {}))
        return nested.map_output(func(*args, **kwargs), kind, partial(self._tap, record, {}))

    def _tap(self, record: str, tapped: dict[int, Any], path: str, tensor: Any) -> Any:
        """A tensor that is passed twice, as to self-attention, has one boundary and stays one tensor."""
        if id(tensor) not in tapped and (errors := self._errors.get(f"{record}.{path}")):
            values = self._model.read(tensor)
            if values is not None and values.size == errors[0].difference.size:
                tracked = tensor + self._zeros[values.dtype.name]
                tapped[id(tensor)] = self._model.experiments.substitute(tracked, values, partial(self._arrive, errors))
        return tapped.get(id(tensor), tensor)

    def _arrive(self, errors: list[OwnError], gradient: Any) -> None:
        if (values := self._model.read(gradient)) is not None:
            for error in errors:
                self._probes.add(error, values)
