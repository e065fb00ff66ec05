"""The passes of one experiment, and what they measure."""

import math
import shutil
from functools import cached_property
from pathlib import Path

import numpy as np

from msprobe_core.compare.combine.isolation import Rounding, innermost, module_of
from msprobe_core.compare.pair.run import Side
from msprobe_core.compare.pair.vocabulary import Vocabulary
from msprobe_core.compare.verdict import Result
from msprobe_core.dump.isolation import Isolation, read_isolation, write_isolation
from msprobe_core.dump.tensors.store import TENSOR_FOLDER
from msprobe_core.experiment import passes
from msprobe_core.experiment.programs import OutputPair, Program, pair_outputs, share_seeds
from msprobe_core.experiment.rounding import rounded
from msprobe_core.numerics.dtypes import Array, roundoff
from msprobe_core.plugins import Plugins
from msprobe_core.record.isolation.arrays import arranged, relative_error
from msprobe_core.record.isolation.golden import GRADIENT, GoldenRun
from msprobe_core.record.isolation.isolator import Replace

Errors = dict[str, dict[str, float]]
"""Of a whole pass: for `loss`, `outputs` and `gradients`, each one's error by its golden path or row."""

_DRIFT_GAIN = 2.0  # the rounded golden model rounds at the boundaries only, and the target after every op
_ALL_NOISE = 0.5
_VANISHING = 1e-5  # of a layer's largest gradient: some hundred roundings of float32
_USUAL = 90  # percentile: one sample of a tensor's drift may be small by chance, where that of its like is not


class Trial:
    """Making one records the golden model, and the target in isolation, into `golden` and `target` in the folder."""

    def __init__(
        self, target: Program, golden: Program, plugins: Plugins, folder: Path, level: str, gradients: bool
    ) -> None:
        self.target, self._golden, self.folder, self._level = target, golden, folder, level
        ours, self._expected = target.run(), golden.run()
        self.outputs = pair_outputs(ours, self._expected)
        share_seeds(target, golden, ours, self._expected, self.outputs)
        target.has_gradients = golden.has_gradients = gradients and bool(golden.seeds)
        self._run = GoldenRun(passes.record(golden, folder / "golden", level, keeps_tensors=True))
        self.dump = passes.record(target, folder / "target", level, isolate=self._run)
        isolation = read_isolation(self.dump.folder) or Isolation()
        self._boundaries = isolation.boundaries
        sides = [Side(dump, Vocabulary(plugins.api_registries(dump.framework))) for dump in (self.dump, self._run.dump)]
        self.rounding = Rounding.of(*sides)
        self.precision = max((dtype for side in sides for dtype in side.precision), key=roundoff)
        """The coarsest dtype that the models work in."""
        if self.rounding.roundoff > roundoff(self.precision):
            self.precision = "float16"  # TF32 has its significand
        self._plain = self._measure_target(set())
        # The golden model, isolated like the target and given rounded values, shows what rounding does at each place.
        floors = self._measure_golden(lambda row, own, golden: rounded(golden, self.precision)).errors
        for boundary in self._boundaries:
            boundary.floor = floors.get(boundary.golden_row)
            boundary.accumulated = self._plain.errors.get(boundary.row)
        write_isolation(self.dump.folder, isolation)

    def results(self, causes: frozenset[str] = frozenset()) -> dict[str, Result]:
        """The worst result of each kind in a plain run, or in one with golden values in place of these modules' own."""
        makers = {module_of(one.maker) for one in self._boundaries}
        mended = {innermost(module, makers) for module in causes}
        measured = self._measure_target(mended) if mended else self._plain
        weights = (one for one in self._boundaries if one.kind == "weight gradient")
        weights = (one for one in weights if one.golden_row not in self._vanishing)
        rows = {one.row: one.golden_row for one in weights if mended.isdisjoint((module_of(one.maker), *one.sharers))}
        errors = self._errors(measured, self.outputs, rows)
        results = {kind: self._worst(kind, found, {}) for kind, found in errors.items()}
        if any(one.error > one.bound for one in results.values()):
            return {kind: self._worst(kind, found, self._drift.get(kind, {})) for kind, found in errors.items()}
        return results

    def record_plain_run(self) -> Path:
        passes.record(self.target, self.folder / "plain", self._level)
        return self.folder / "plain"

    def remove_tensors(self) -> None:
        shutil.rmtree(self._run.dump.folder / TENSOR_FOLDER, ignore_errors=True)

    def _measure_target(self, mended: set[str]) -> passes.Measured:
        rows = {one.row for one in self._boundaries if module_of(one.maker) in mended and not one.discrete}

        def replace(row: str, own: Array, golden: Array) -> Array | None:
            if row in rows:
                return golden
            return own if row + GRADIENT in rows else None  # a gradient can be replaced only where its tensor was

        return passes.measure(self.target, self._run, passes.target_matches(self._boundaries), replace)

    def _measure_golden(self, replace: Replace) -> passes.Measured:
        matches = passes.golden_matches(self._boundaries)
        return passes.measure(self._golden, self._run, matches, replace, self.precision)

    @cached_property
    def _vanishing(self) -> set[str]:
        """The golden gradients that are zero but for rounding, such as that of a bias before a normalisation."""
        layers = (call.leaves for call in self._run.dump.calls if call.kind == "parameters_grad")
        return {one.row for own in layers for one in own if one.norm < _VANISHING * max(leaf.norm for leaf in own)}

    @cached_property
    def _drift(self) -> Errors:
        """What rounding alone does to the results: the golden model, with all that crosses a boundary rounded."""
        measured = self._measure_golden(lambda row, own, golden: rounded(own, self.precision))
        rows = {one.golden_row: one.golden_row for one in self._boundaries if one.kind == "weight gradient"}
        return self._errors(measured, [OutputPair(path, path, ()) for path in self._expected], rows)

    def _errors(self, measured: passes.Measured, outputs: list[OutputPair], gradients: dict[str, str]) -> Errors:
        errors: Errors = {}
        for path, golden_path, axes in outputs:
            values, golden = measured.outputs.get(path), self._expected[golden_path]
            error = 1.0
            if values is not None and values.size == golden.size:
                error = relative_error(values, arranged(golden, axes, values.shape))
            errors.setdefault("loss" if golden.size == 1 else "outputs", {})[golden_path] = error
        for row, golden_row in gradients.items():
            errors.setdefault("gradients", {})[golden_row] = measured.errors.get(row, 1.0)
        return errors

    def _worst(self, kind: str, errors: dict[str, float], drift: dict[str, float]) -> Result:
        # A gradient that rounding alone changes wholly shows nothing.
        errors = {key: error for key, error in errors.items() if drift.get(key, 0.0) < _ALL_NOISE} or errors
        known = [drift[key] for key in errors if key in drift]
        usual = float(np.percentile(known, _USUAL, method="lower")) if known else 0.0

        terms = {one.golden_row: one.terms for one in self._boundaries}

        def bound(key: str) -> float:
            floor = _DRIFT_GAIN * max(drift.get(key, 0.0), usual)
            return self.rounding.bound(floor, kind == "gradients") + self.rounding.summation(terms.get(key, 0))

        worst = max(errors, key=lambda key: errors[key] / (bound(key) or math.inf))
        return Result(errors[worst], bound(worst))
