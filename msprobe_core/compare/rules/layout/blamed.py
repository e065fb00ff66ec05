"""What a rule for layouts is given, and what it answers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from msprobe_core.compare.align.match.sequences import Arrangement
from msprobe_core.compare.align.merge.assembly import Assembly
from msprobe_core.compare.align.merge.merger import Merged, Merger
from msprobe_core.compare.align.structure.run import Module, Run
from msprobe_core.compare.verdict import RunLayout
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.row_sketch import RowSketch

EXPLAINED = 0.2
"""A prediction explains a difference if it leaves at most this share. An unrelated one leaves more than all of it."""


class LayoutReason(NamedTuple):
    rule: str
    message: str
    evidence: dict[str, Any] = {}
    module: Module | None = None
    """Where the fault lies, if not where its effect was blamed. It is one of the suspected run's."""
    is_general: bool = False
    """Whether it concerns the gradients of the whole model, and no one module."""
    rank: int | None = None
    """Where the fault lies, if the tensor does not show it."""
    shown_by: Merged | None = None
    """Another tensor, whose rows show the ranks at fault."""


@dataclass(frozen=True)
class Blamed:
    """A tensor that differs, seen from the run that is suspected. Either run may be the one in pieces."""

    merger: Merger
    merged: Merged
    which: int
    """0 if the target is suspected, and 1 if the golden run is."""
    layout: RunLayout
    noise: float
    """The error that the blamed call inherits."""

    @property
    def run(self) -> Run:
        return self.merger.runs[self.which]

    @property
    def assembly(self) -> Assembly:
        return self.merged.pair[:2][self.which]

    @property
    def arrangement(self) -> Arrangement:
        return (self.merger.tokens.target, self.merger.tokens.golden)[self.which]

    @property
    def other_arrangement(self) -> Arrangement:
        return (self.merger.tokens.golden, self.merger.tokens.target)[self.which]

    @property
    def module(self) -> Module | None:
        module = self.merged.module
        return self.merger.counterparts[module].module if module and self.which else module

    @property
    def is_weight(self) -> bool:
        return self.merged.place.startswith("parameters")

    @property
    def is_weight_gradient(self) -> bool:
        return self.merged.place.startswith("gradients")

    @property
    def roundoff(self) -> float:
        return max(side.pieces[0].roundoff for side in self.merged.pair[:2])

    @property
    def label(self) -> str:
        """What it is of its module."""
        section, _, name = self.merged.place.partition(".")
        name = name if self.is_weight or self.is_weight_gradient else "output" if section == "output" else "input"
        return f"the gradient of its {name}" if self.merged.is_gradient else f"its {name}"

    @cached_property
    def _sketches(self) -> tuple[RowSketch, RowSketch]:
        return self.merged.pair.sketches()

    @property
    def actual(self) -> RowSketch:
        return self._sketches[self.which]

    @property
    def expected(self) -> RowSketch:
        return self._sketches[1 - self.which]

    @cached_property
    def copies(self) -> dict[int, RowSketch]:
        """The versions that differ from each other, by their number."""
        return {at: self.assembly.join(self.assembly.versions[at]) for at in self.assembly.distinct_versions()}

    def at(self, merged: Merged) -> Blamed:
        return Blamed(self.merger, merged, self.which, self.layout, self.noise)

    def gradients(self) -> list[Blamed]:
        """Those of all weights, but for any that is only rounding noise."""
        found = [merged for merged in self.merger.merged.values() if merged.place.startswith("gradients")]
        norms = [merged.tensors[1 - self.which].norm or 0.0 for merged in found]
        return [self.at(merged) for merged, norm in zip(found, norms) if norm > 1e-3 * np.median(norms)]

    def is_explained_by(self, predicted: RowSketch) -> bool:
        return (self.actual - predicted).norm < EXPLAINED * (self.actual - self.expected).norm

    def is_right(self, amended: RowSketch) -> bool:
        return (amended - self.expected).norm < EXPLAINED * (self.actual - self.expected).norm

    @cached_property
    def row_errors(self) -> Array:
        sizes = np.maximum(self.actual.norms, self.expected.norms)
        return np.asarray(self.actual.distances(self.expected) / np.maximum(sizes, np.median(sizes) or 1.0))

    @cached_property
    def departing(self) -> Array:
        """Which rows are off: nearer, on a log scale, to the worst row than to the inherited error."""
        errors, noise = self.row_errors, max(self.noise, self.roundoff)
        if self.assembly.is_folded:
            return np.ones(len(errors), bool)
        return np.asarray(errors >= min(math.sqrt(noise * errors.max()), errors.max()))

    @property
    def departing_tokens(self) -> Array:
        """Empty unless it is an activation."""
        tokens = self.merged.pair.tokens
        return np.zeros(0, int) if tokens is None else np.asarray(tokens[self.departing])

    def departs_only_at(self, flagged: Array) -> bool:
        """Whether the code of a module that mixes tokens goes wrong at flagged tokens, and at no others."""
        module, tokens = self.module, self.departing_tokens
        is_layer = module is not None and module.weights and not module.children and self.label == "its output"
        if not len(tokens) or self.merged.is_gradient or is_layer:
            return False
        return bool(flagged[tokens].all()) and not self._is_one_replica()

    def _is_one_replica(self) -> bool:
        """Whether just the rows of one replica depart, so that its rank is the likelier reason."""
        target, tokens = self.merger.runs[0], self.merged.pair.tokens
        replicas = np.array([batch.replica for batch in target.batches])[self.merger.tokens.target.batch[tokens]]
        return not self.departing.all() and np.array_equal(self.departing, replicas == replicas[self.departing][0])

    def spares(self, flagged: Array) -> bool:
        """Whether any of the flagged tokens was compared, so that its agreement means something."""
        return self.merged.pair.tokens is not None and bool(flagged[self.merged.pair.tokens].any())


Rule = Callable[[Blamed], LayoutReason | None]


def holds_for_most(blamed: Blamed, holds: Callable[[Blamed], bool]) -> bool:
    """Whether what holds for one weight's gradient does for most."""
    others = blamed.gradients() if blamed.is_weight_gradient else []
    return 2 * sum(map(holds, others)) > len(others) > 1
