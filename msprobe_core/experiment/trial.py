"""The passes of one experiment, and what they measure."""

import math
import shutil
from collections import Counter
from collections.abc import Collection, Mapping
from copy import copy
from functools import cached_property, partial
from pathlib import Path

from msprobe_core.compare.combine.isolation import innermost, leaks_gradient, module_of
from msprobe_core.compare.combine.layers import Layer
from msprobe_core.compare.pair.quantised import with_effective_weights
from msprobe_core.compare.pair.run import Side
from msprobe_core.compare.pair.vocabulary import Vocabulary
from msprobe_core.compare.predict.precision import Rounding
from msprobe_core.dump.isolation import Isolation, read_isolation, write_isolation
from msprobe_core.experiment import passes
from msprobe_core.experiment.costs.effects import effect_rows, estimate_effects
from msprobe_core.experiment.costs.outputs import golden_outputs
from msprobe_core.experiment.costs.own_errors import CollectingRun
from msprobe_core.experiment.programs import PassResults, Program
from msprobe_core.experiment.quantised import (
    FORWARD_ONLY,
    are_stored_differently,
    rounds_as_it_runs,
    survey_grids,
    with_weights,
)
from msprobe_core.experiment.results.checks import Check, ResultKind, bounded
from msprobe_core.experiment.results.forward import ForwardResults
from msprobe_core.experiment.results.gradients import other_parameters, pair_gradients, weight_names
from msprobe_core.experiment.rounding import rounded
from msprobe_core.experiment.short_sums import wrong_in_short_sums
from msprobe_core.numerics.dtypes import Array, roundoff
from msprobe_core.plugins import Plugins
from msprobe_core.record.isolation.golden import GRADIENT
from msprobe_core.record.isolation.isolator import Replace
from msprobe_core.record.tasks import StatisticsTask

_VANISHING = 1e-5  # of a layer's largest gradient: some hundred roundings of float32


class Trial:
    """Making one records the golden model, and the target in isolation, into `golden` and `target` in the folder."""

    def __init__(
        self,
        target: Program,
        golden: Program,
        plugins: Plugins,
        folder: Path,
        level: str,
        gradients: bool,
        sources: Mapping[str, set[str]],
    ) -> None:
        self.target, self._golden, self.folder, self._level = target, golden, folder, level
        uses = Counter(path for paths in sources.values() for path in paths)
        self.fused_or_split = [own for own, paths in sources.items() if sum(uses[path] for path in paths) > 1]
        """The paths of the target's layers that have no one golden partner."""
        survey = partial(survey_grids, (target, golden), plugins, folder / "survey", level)
        self.grids = survey() if are_stored_differently((target, golden)) else None
        sides = self._record(gradients, sources, plugins)
        if self.grids is None and rounds_as_it_runs(sides):
            self.grids = survey()
            for role in ("target", "golden"):
                shutil.rmtree(folder / role)
            sides = self._record(gradients, sources, plugins)
        self.notes = [FORWARD_ONLY] if gradients and self.grids else []
        isolation = read_isolation(self.dump.folder) or Isolation()
        self._boundaries = isolation.boundaries
        self.sides, self.rounding = sides, Rounding.of(*sides)
        self.precision = max((dtype for side in sides for dtype in side.precision), key=roundoff)
        """The coarsest dtype that the models work in."""
        if self.rounding.roundoff > roundoff(self.precision):
            self.precision = "float16"  # TF32 has its significand
        self._weight_gradients = [boundary for boundary in self._boundaries if boundary.kind == "weight gradient"]
        names = [weight_names(boundary) for boundary in self._weight_gradients]
        self._other_weights = (
            other_parameters(target.model, (ours for ours, _ in names)),
            other_parameters(golden.model, (theirs for _, theirs in names)),
        )
        self._plain = self._measure_target(set())
        self._pair_other_gradients()
        self._measure_floors()
        for boundary in wrong_in_short_sums((target, golden), self._run, self._boundaries, self.rounding, sides[0]):
            boundary.terms = 0
        write_isolation(self.dump.folder, isolation)

    def _record(self, gradients: bool, sources: Mapping[str, set[str]], plugins: Plugins) -> list[Side]:
        target, golden, grids = self.target, self._golden, self.grids
        target.has_gradients = golden.has_gradients = gradients and grids is None
        self.forward = ForwardResults(target.survey(), golden.survey())
        target.seeds, golden.seeds = self.forward.seeds()
        ours, theirs = (with_weights(grids.sizes),) * 2 if grids else (StatisticsTask, passes.BoundaryTensors)
        golden_dump, self._expected = passes.record(golden, self.folder / "golden", self._level, theirs)
        self._run = CollectingRun(golden_dump, sources)
        if grids:
            grids.withhold(self._run)
        self.dump = passes.record(target, self.folder / "target", self._level, ours, self._run).dump
        dumps = with_effective_weights(self.dump, golden_dump), with_effective_weights(golden_dump, self.dump)
        return [Side(dump, Vocabulary(plugins.api_registries(dump.framework))) for dump in dumps]

    def layers(self) -> list[Layer]:
        """A row for each of the target's modules, with its effect on the outputs. It can be asked once."""
        errors = self._run.take_own_errors(self._boundaries)
        outputs = golden_outputs(self.forward.outputs, self._expected.outputs) if errors else []
        effects = estimate_effects(self._golden, self._run, errors, outputs, self._plain.results.outputs)
        return effect_rows(self.target.model, self.dump, self._boundaries, effects)

    def unrepeated_outputs(self) -> tuple[str | None, str | None]:
        """For the target and the golden model: an output that differs between two passes from the same state."""
        return (
            self.forward.unrepeated(self._plain.results, self.rounding, is_golden=False),
            self.forward.unrepeated(self._expected, self.rounding, is_golden=True),
        )

    def checks(self) -> list[Check]:
        """Of every result of a plain run."""
        checks = self.forward.checks(self._plain.results, self.rounding) + self._recorded_checks(self._plain, set())
        if self.grids:
            return [
                self.grids.widened(check, self.is_on_boundary(check)) for check in bounded(checks, self.rounding, {})
            ]
        return self._bounded(checks + self._other_checks(self._plain.results, is_golden=False))

    def checks_after_mending(self, causes: frozenset[str]) -> list[Check]:
        """In a run with golden values in place of these modules' own. It has the results that lie on a boundary."""
        makers = {module_of(boundary.maker) for boundary in self._boundaries}
        fixed = {innermost(module, makers) for module in causes}
        if self.grids:  # and in place of those that quantisation has changed
            lossy = (own for own in self._boundaries if own.error > self.rounding.bound(own.floor))
            fixed.update(module_of(boundary.maker) for boundary in lossy)
        measured = self._measure_target(fixed)
        outputs = self.forward.checks(measured.results, self.rounding)
        outputs = [check for check in outputs if self.is_on_boundary(check)]
        return self._bounded(outputs + self._recorded_checks(measured, fixed))

    def leaks_gradients(self, modules: set[str]) -> bool:
        """Whether the gradients behind one of these modules stay wrong when its values are replaced."""
        calls = (call for call in self.dump.calls if call.kind == "module" and call.module in modules and call.parent)
        return any(leaks_gradient(call, self._boundaries) for call in calls)

    def is_on_boundary(self, check: Check) -> bool:
        """Whether a forward result is a tensor that isolation sees, unlike a number or one inside an object."""
        return check.name in self._expected.replaceable

    def record_plain_run(self) -> Path:
        passes.record(self.target, self.folder / "plain", self._level)
        return self.folder / "plain"

    def record_forward(self, name: str, is_golden: bool = False, rows: Collection[str] = ()) -> Side:
        """A plain forward pass of one model, which saves the tensors of these rows."""
        program = copy(self._golden if is_golden else self.target)
        program.has_gradients = False
        dump = passes.record(program, self.folder / name, self._level, passes.tensors_of(rows)).dump
        return Side(dump, self.sides[is_golden].vocabulary)

    def _pair_other_gradients(self) -> None:
        model, wanted = self._golden.model, self._other_weights[1]
        parameters = (tensor for name, tensor in model.named_parameters().items() if name in wanted)
        is_trained = any(model.hooks.tensors.describe(tensor).get("requires_grad", True) for tensor in parameters)
        if is_trained and self._golden.has_gradients:
            self._expected.gradients = self._golden.execute(weights=wanted).gradients
        found = self._plain.results.gradients, self._expected.gradients
        self._other_gradients, self.unpaired_weights = pair_gradients(
            self.target.model, model, self._other_weights, found
        )

    def _measure_floors(self) -> None:
        """Isolated like the target and given rounded values, the golden model shows what rounding does."""
        floors = self._measure_golden(lambda row, own, golden: rounded(golden, self.precision)).errors
        for boundary in self._boundaries:
            boundary.floor = floors.get(boundary.golden_row)
            boundary.accumulated = self._plain.errors.get(boundary.row)

    def _measure_target(self, fixed: set[str]) -> passes.Measured:
        rows = {
            boundary.row
            for boundary in self._boundaries
            if module_of(boundary.maker) in fixed and not boundary.discrete
        }

        def replace(row: str, own: Array, golden: Array) -> Array | None:
            if row in rows:
                return golden
            return own if row + GRADIENT in rows else None  # a gradient can be replaced only where its tensor was

        matches = passes.target_matches(self._boundaries)
        return passes.measure(self.target, self._run, matches, replace, weights=self._other_weights[0])

    def _measure_golden(self, replace: Replace) -> passes.Measured:
        matches = passes.golden_matches(self._boundaries)
        return passes.measure(self._golden, self._run, matches, replace, self.precision, self._other_weights[1])

    def _recorded_checks(self, measured: passes.Measured, fixed: set[str], is_golden: bool = False) -> list[Check]:
        checks = []
        for boundary in self._weight_gradients:
            users = module_of(boundary.maker), *boundary.sharers
            if boundary.golden_row not in self._vanishing and fixed.isdisjoint(users):
                error = measured.errors.get(boundary.golden_row if is_golden else boundary.row, 1.0)
                checks.append(Check("gradients", boundary.golden_row, error, is_recorded=True, terms=boundary.terms))
        return checks

    def _other_checks(self, results: PassResults, is_golden: bool) -> list[Check]:
        longest = max((math.prod(leaf.shape[:-1]) for leaf in self._run.leaves.values()), default=0)
        checks = []
        for pair in self._other_gradients:
            error = (pair.in_golden() if is_golden else pair).error(results.gradients, self._expected.gradients)
            checks.append(Check("gradients", pair.label, error, terms=longest if pair.is_vector else 0))
        return checks

    def _bounded(self, checks: list[Check]) -> list[Check]:
        """The drift costs a pass, so it is measured only if a result needs it."""
        tight = bounded(checks, self.rounding, {})
        return bounded(checks, self.rounding, self._drift) if any(check.is_beyond for check in tight) else tight

    @cached_property
    def _vanishing(self) -> set[str]:
        """The golden gradients that are zero but for rounding, such as that of a bias before a normalisation."""
        layers = (call.leaves for call in self._run.dump.calls if call.kind == "parameters_grad")
        return {
            boundary.row
            for own in layers
            for boundary in own
            if boundary.norm < _VANISHING * max(leaf.norm for leaf in own)
        }

    @cached_property
    def _drift(self) -> dict[tuple[ResultKind, str], float]:
        """What rounding alone does to the results: the golden model, with all that crosses a boundary rounded."""
        measured = self._measure_golden(lambda row, own, golden: rounded(own, self.precision))
        checks = [
            *self.forward.checks(measured.results, self.rounding, is_golden=True),
            *self._recorded_checks(measured, set(), is_golden=True),
            *self._other_checks(measured.results, is_golden=True),
        ]
        return {check.key: check.error for check in checks}
