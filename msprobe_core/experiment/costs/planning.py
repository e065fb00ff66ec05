"""`precision_plan`: estimate the effects on each batch, and search with runs of the two models."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from msprobe_core.compare.combine.isolation import module_of
from msprobe_core.dump.isolation import Boundary, Isolation, read_isolation
from msprobe_core.dump.names import parse_name
from msprobe_core.errors import MsprobeError
from msprobe_core.experiment import passes
from msprobe_core.experiment.costs.effects import estimate_effects
from msprobe_core.experiment.costs.hybrid import GoldenPartner, HybridRun
from msprobe_core.experiment.costs.outputs import GoldenOutput, golden_outputs
from msprobe_core.experiment.costs.own_errors import CollectingRun
from msprobe_core.experiment.costs.search import Keepable, Kept, PlanSearch, is_inside, outermost
from msprobe_core.experiment.inputs import Inputs
from msprobe_core.experiment.models import Frameworks, LiveModel
from msprobe_core.experiment.programs import Function, Program
from msprobe_core.experiment.results.outputs import OutputPairing
from msprobe_core.numerics.dtypes import numpy_dtype
from msprobe_core.record.calls.module_tree import named_modules
from msprobe_core.record.isolation.golden import INPUTS, GoldenRun
from msprobe_core.report.precision_plan import PrecisionPlan

_MATERIAL = 1.01  # a parent is worth keeping whole if that gains this many times what its parts gain
_NO_OUTPUTS = (
    "The models share no floating output, so a plan has no error to meet. Have both return one, such as the logits,"
    " with `call=` of `compare_models`."
)


@dataclass(frozen=True)
class Planner:
    """What a comparison keeps for a later plan. The pairs have the target first."""

    modules: tuple[Any, Any]
    calls: tuple[Function | None, ...]
    inputs: Inputs
    sources: Mapping[str, set[str]]

    def __call__(self, max_error: float, batches: Iterable[Any] | None) -> PrecisionPlan:
        if isinstance(max_error, bool) or not isinstance(max_error, Real) or not 0 <= float(max_error) < math.inf:
            raise MsprobeError(f"`max_error` is the outputs' relative error, such as 0.01, and not {max_error!r:.60}.")
        frameworks = Frameworks()
        given = [self.inputs] if batches is None else list(map(frameworks.inputs, _listed(batches)))
        target, golden = map(frameworks.model, self.modules, ("target", "golden"))
        programs = Program(target, given[0], self.calls[0], None), Program(golden, given[0], self.calls[1], None)
        planning = _Planning(*programs, self.sources, leaves_autocast=self.calls[0] is not self.calls[1])
        for inputs in given:
            planning.add_batch(inputs)
        return planning.plan(float(max_error))


def _listed(batches: Iterable[Any]) -> list[Any]:
    is_single = isinstance(batches, Mapping | str) or hasattr(batches, "shape") or not isinstance(batches, Iterable)
    listed = [] if is_single else list(batches)
    if not listed:
        raise MsprobeError("`batches` must be a list of one or more batches, each like `inputs` of `compare_models`.")
    return listed


class _PlanBatch(NamedTuple):
    target: Program
    outputs: list[GoldenOutput]


class _Planning:
    def __init__(
        self, target: Program, golden: Program, sources: Mapping[str, set[str]], leaves_autocast: bool
    ) -> None:
        self._target, self._golden, self._sources = target, golden, sources
        self._batches: list[_PlanBatch] = []
        self._partners: dict[str, GoldenPartner] = {}
        self._hybrid = HybridRun(golden.model, self._partners, leaves_autocast)
        self._unknown: set[str] = set()
        self._gain_alone: dict[str, float] = defaultdict(float)
        """By module, summed over the batches: the square of the error that goes if it alone is kept."""
        self._gain_inside: dict[str, float] = defaultdict(float)
        """The same, if a module around it is kept."""

    def add_batch(self, inputs: Inputs) -> None:
        target, golden = self._target.given(inputs), self._golden.given(inputs)
        with tempfile.TemporaryDirectory(prefix="msprobe-") as folder:
            dump, expected = passes.record(golden, Path(folder, "golden"), "L0", passes.BoundaryTensors)
            run = CollectingRun(dump, self._sources)
            dump, isolated = passes.record(target, Path(folder, "target"), "L0", isolate=run)
            boundaries = (read_isolation(dump.folder) or Isolation()).boundaries
            errors = run.take_own_errors(boundaries)
        outputs = golden_outputs(OutputPairing(isolated.outputs, expected.outputs).pairs, expected.outputs)
        if not outputs:
            raise MsprobeError(_NO_OUTPUTS)
        self._batches.append(_PlanBatch(target, outputs))
        self._partners.update(_partners(golden.model, run, boundaries))
        cast_shares = {error.module: error.cast_share for error in errors}
        for module, effect in estimate_effects(golden, run, errors, outputs, self._hybrid.outputs(target, ())).items():
            if effect is None:
                self._unknown.add(module)
            else:  # an own error holds the casts of the input and the output, which a module that is kept alone has too
                self._gain_alone[module] += effect**2 * max(1 - 2 * cast_shares[module], 0.0)
                self._gain_inside[module] += effect**2 * (1 - cast_shares[module])

    def plan(self, max_error: float) -> PrecisionPlan:
        search = PlanSearch(self._keepable(), self._error, self._overflow, max_error)
        with self._golden.restoring() as interrupts:
            steps = interrupts.allowing(search.steps)
        kept = {path for step in steps for path in step.added}
        return PrecisionPlan(
            max_error=max_error,
            error=steps[-1].error or 0.0,
            modules=[path for path in self._target.model.paths.values() if path in kept],
            kept_bytes=steps[-1].kept_bytes,
            total_bytes=search.size([""]),
            batches=len(self._batches),
            steps=steps,
        )

    def _keepable(self) -> dict[str, Keepable]:
        """A parent gains nothing if its parts gain as much: a quantiser's configuration names the layers."""
        found: dict[str, Keepable] = {}
        for path in sorted(self._partners, key=len, reverse=True):
            inner = (gain for other, gain in self._gain_inside.items() if other != path and is_inside(other, path))
            gain = (self._gain_alone.get(path, 0.0) + sum(inner)) / len(self._batches)
            parts = outermost({other for other in found if found[other].gain and is_inside(other, path)})
            if gain <= _MATERIAL * sum(found[other].gain or 0.0 for other in parts):
                gain = 0.0
            found[path] = Keepable(self._partners[path].weights, None if path in self._unknown else gain)
        return found | {"": Keepable(_sizes(self._golden.model, self._golden.model.module), None)}

    def _error(self, kept: Kept) -> float:
        return max(self._batch_error(batch, kept) for batch in self._batches)

    def _batch_error(self, batch: _PlanBatch, kept: Kept, watches_overflow: bool = False) -> float:
        found = self._hybrid.outputs(batch.target, kept, watches_overflow)
        return max(output.error(found) for output in batch.outputs)

    def _overflow(self, kept: Kept) -> str:
        for batch in self._batches:
            if self._batch_error(batch, kept, watches_overflow=True) == math.inf:
                return self._hybrid.overflowed or ""
        return ""


def _partners(golden: LiveModel, run: GoldenRun, boundaries: list[Boundary]) -> dict[str, GoldenPartner]:
    """For the layers whose values are laid out alike, and the parents that are of one class too."""
    modules, calls = dict(named_modules(golden.hooks, golden.module)), {call.name: call for call in run.calls}
    turned = {module_of(boundary.record) for boundary in boundaries if boundary.axes}
    first_weight = next(iter(golden.parameters()), None)
    found: dict[str, GoldenPartner] = {}
    for boundary in boundaries:
        path, call = module_of(boundary.record), calls[boundary.golden_record]
        is_unlike = run.modules_inside(call) and call.op != parse_name(boundary.record).op
        if boundary.kind != "output" or not path or path in turned or is_unlike:
            continue
        if path not in found:
            module = modules[call.module]
            dtype = next((leaf.dtype for leaf in call.tensors(*INPUTS) if leaf.is_float), None)
            beside = next(iter(_tensors(golden, module)), first_weight)
            found[path] = GoldenPartner(module, dtype, {}, _sizes(golden, module), beside)
        own = boundary.row.removeprefix(f"{boundary.record}.")
        found[path].outputs[own] = boundary.golden_row.removeprefix(f"{call.name}.")
    return found


def _tensors(model: LiveModel, module: Any) -> list[Any]:
    hooks = model.hooks
    modules = (inner for _, inner in named_modules(hooks, module))
    return [
        tensor for inner in modules for tensor in (*hooks.parameters(inner).values(), *hooks.buffers(inner).values())
    ]


def _sizes(model: LiveModel, module: Any) -> dict[int, int]:
    return {
        id(tensor): math.prod(tensor.shape) * numpy_dtype(model.dtype_of(tensor)).itemsize
        for tensor in _tensors(model, module)
    }
