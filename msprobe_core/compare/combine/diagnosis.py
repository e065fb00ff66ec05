"""Diagnose one step of one rank: pair, measure, blame and explain."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msprobe_core.compare.blame.search import Blame, Finding
from msprobe_core.compare.comparators import CallPair, Comparator, Objection
from msprobe_core.compare.graph.forward import ForwardTrace
from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.graph.timeline import follow
from msprobe_core.compare.graph.tolerance import Tolerance
from msprobe_core.compare.measure.ruler import Ruler
from msprobe_core.compare.pair.pairing import Overrides, Pairing
from msprobe_core.compare.pair.run import Side
from msprobe_core.compare.pair.vocabulary import Vocabulary
from msprobe_core.compare.rules.sites import Explainer
from msprobe_core.compare.verdict import Cause
from msprobe_core.dump.records import Call, Dump, Leaf
from msprobe_core.plugins import Plugins

log = logging.getLogger("msprobe")

_MOST_CAUSES = 200  # in one step of one rank; more means unrelated weights, which a note says in one line


@dataclass(frozen=True)
class Rules:
    """How strictly two dumps are compared."""

    exact: bool = False
    """Demand equal bits."""
    noise: Dump | None = None
    """A second golden run, whose differences from the first are no fault."""
    as_loaded: bool = True
    """Whether no optimizer has touched the weights yet, so that they must agree to their storage's precision."""
    overrides: Callable[[Side, Side], Overrides] | None = None
    """What mapping files say of two dumps."""


class Diagnosis:
    """All that is known of one pair of dumps. Tables and pages are drawn from it."""

    def __init__(self, target: Dump, golden: Dump, plugins: Plugins, rules: Rules | None = None) -> None:
        rules = rules or Rules()
        self.target, self.golden = target, golden
        with_apis = "L0" not in (target.level, golden.level)
        sides = [Side(dump, Vocabulary(plugins.api_registries(dump.framework)), with_apis) for dump in (target, golden)]
        self.pairing = Pairing(sides[0], sides[1], rules.overrides(*sides) if rules.overrides else None)
        self.ruler = Ruler(target, golden)
        noise = {} if rules.noise is None else Diagnosis(rules.noise, golden, plugins).errors_by_golden_row()
        self.tolerance = Tolerance(sides[0], sides[1], rules.exact, noise)
        self.trace = ForwardTrace(self.pairing, self.ruler, self.tolerance, rules.as_loaded)
        self.loss_scale = follow(self.trace)
        self.objections = self._collect_objections(plugins.comparators())
        """What the comparators say, by target call."""
        explainer = Explainer(self.trace, self.objections, self.loss_scale)
        self.findings: list[tuple[Finding, Cause]] = []
        """The causes within this step and rank, in the order of the run: one for each module."""
        blamed: set[str] = set()
        for finding in Blame(self.trace, self.objections).findings():
            if len(blamed) == _MOST_CAUSES:
                break
            cause = explainer.cause(finding)
            if cause.module not in blamed:
                blamed.add(cause.module)
                self.findings.append((finding, cause))

    @property
    def observations(self) -> list[Observation]:
        """Each distinct pair of tensors, in the order of the run."""
        return self.trace.observations

    def observation(self, leaf: Leaf) -> Observation | None:
        """What is known of a tensor of the target run; None if it has no partner."""
        return self.trace.at.get(leaf)

    def methods(self) -> Counter[str]:
        return Counter(seen.difference.method for seen in self.observations if seen.difference.relation != "unknown")

    def errors_by_golden_row(self) -> Mapping[str, float]:
        return {
            other.row: seen.error
            for call in self.pairing.partner
            for leaf, other in self.pairing.leaves(call)
            if (seen := self.observation(leaf))
        }

    def _collect_objections(self, comparators: list[Comparator]) -> dict[Call, list[Objection]]:
        found: dict[Call, list[Objection]] = {}
        pairs = [
            CallPair(call, other, self.pairing) for call, other in self.pairing.partner.items() if not call.is_backward
        ]
        for comparator in comparators:
            try:
                for pair in pairs:
                    if objections := comparator.objections(pair):
                        found.setdefault(pair.target, []).extend(objections)
            except Exception as error:  # a plugin's failure costs only its own rule
                log.warning("msprobe: skipping the comparator %s, which failed (%r).", type(comparator).__name__, error)
        return found
