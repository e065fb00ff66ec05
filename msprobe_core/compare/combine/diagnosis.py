"""Diagnose one step of one rank: pair, measure, blame and explain."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from msprobe_core.account import Doubt
from msprobe_core.compare.blame.proof import Proof, proofs
from msprobe_core.compare.blame.replaced import inputs_of, replaced_values
from msprobe_core.compare.blame.results import borrowed_gradients, check_results, find_results
from msprobe_core.compare.blame.routed_rows import beyond_ties
from msprobe_core.compare.blame.search import Finding, Search
from msprobe_core.compare.comparators import CallPair, Objection
from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.graph.timeline import build_graph
from msprobe_core.compare.locate.finding import locate
from msprobe_core.compare.pair.common_part import common_part
from msprobe_core.compare.pair.dropout_rates import rate_mismatches
from msprobe_core.compare.pair.pairing import Overrides, Pairing
from msprobe_core.compare.pair.quantised import with_effective_weights
from msprobe_core.compare.pair.run import Side
from msprobe_core.compare.pair.vocabulary import Vocabulary
from msprobe_core.compare.predict.error_model import ErrorModel, Floor
from msprobe_core.compare.predict.floors import NoiseFloor, ReferenceFloor
from msprobe_core.compare.predict.precision import Precision
from msprobe_core.compare.predict.quantised.activations import other_functions
from msprobe_core.compare.rules.case import Case
from msprobe_core.compare.rules.explain import explain
from msprobe_core.compare.rules.setup.removed_dropout import DropoutObjection
from msprobe_core.compare.verdict import Cause, Layout
from msprobe_core.dump.records import Call, Dump, Leaf
from msprobe_core.plugins import Plugins

_MOST_CAUSES = 200  # in one step of one rank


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
    reference: Dump | None = None
    """The golden run in higher precision."""
    stand_ins: frozenset[str] = frozenset()
    """The paths of the target's layers where one run was given the other's output."""


def pair(target: Dump, golden: Dump, plugins: Plugins, overrides: Callable[[Side, Side], Overrides] | None) -> Pairing:
    dumps = common_part(target, golden), common_part(golden, target)
    dumps = with_effective_weights(*dumps), with_effective_weights(*dumps[::-1])
    with_apis = all(dump.holds("inner_ops") for dump in dumps)
    with_outer_apis = all(dump.holds("outer_ops") and dump.holds("modules") for dump in dumps)
    ours, theirs = (
        Side(dump, Vocabulary(plugins.api_registries(dump.framework)), with_apis, with_outer_apis) for dump in dumps
    )
    return Pairing(ours, theirs, overrides(ours, theirs) if overrides else None)


class Diagnosis:
    """All that is known of one pair of dumps. Tables and pages are drawn from it."""

    layout: Layout | None = None
    """How the runs were divided, if these dumps were assembled from their pieces."""

    def __init__(
        self, target: Dump, golden: Dump, plugins: Plugins, rules: Rules | None = None, pairing: Pairing | None = None
    ) -> None:
        """Give the `pairing` if it has been made already."""
        rules = rules or Rules()
        self.pairing = pairing or pair(target, golden, plugins, rules.overrides)
        target, golden = self.pairing.target.dump, self.pairing.golden.dump
        self.target, self.golden, self.exact = target, golden, rules.exact
        self.graph = graph = build_graph(self.pairing, rules.as_loaded)
        self.ruler, self.observations = graph.ruler, graph.observations
        self.precision = Precision(graph)
        floors: list[Floor] = []
        if rules.reference is not None:
            floors.append(
                ReferenceFloor(graph, build_graph(pair(golden, rules.reference, plugins, None), rules.as_loaded))
            )
        if rules.noise is not None:
            floors.append(NoiseFloor(build_graph(pair(golden, rules.noise, plugins, None), rules.as_loaded)))
        model = ErrorModel(graph, self.precision, rules.exact, floors)
        model.apply()
        self.quantisation = quantisation = model.quantisation
        self.doubtful_gradients = [] if floors else model.doubtful_gradients
        self.results = find_results(graph)
        self.errors, self.unexplained = check_results(graph, self.results, self.precision, rules.exact, bool(floors))
        """Of each kind of result, and a sentence for each that is beyond its bound."""
        self.unexplained += [] if floors else beyond_ties(graph, self.precision)
        self.doubts: list[Doubt] = []
        """One for each comparator or rule that failed."""
        self.objections = _objections(self.pairing, plugins, self.doubts)
        """What the comparators say, by target call."""
        self.findings: list[tuple[Finding, Cause]] = []
        """The causes among the calls of this step and rank, in the order of the run: one for each module."""
        blamed: set[str] = set()
        ends = {*self.results, *replaced_values(graph), *borrowed_gradients(graph), *inputs_of(graph, rules.stand_ins)}
        search = Search(graph, self.precision, ends, rules.exact)
        proven = proofs(graph, self.objections, self.precision.rounding)
        certain = [proof for proof in proven if proof.call or not quantisation.is_rectified(proof.value)]
        certain += [Proof(value, None) for value in other_functions(graph)] if quantisation else []
        faults = {value: blamed.fault for value, blamed in quantisation.faults.items()}
        certain += [Proof(value, blamed.call, is_plugins=True) for value, blamed in quantisation.faults.items()]
        found = search.findings(certain)
        for finding in found or (search.magnifier() if self.unexplained else []):
            site, noise = locate(graph, finding), self.precision.rounding + 2 * finding.value.drift
            if site.module not in blamed and len(blamed) < _MOST_CAUSES:
                cause = explain(
                    Case(graph, finding.value, site, self.objections, noise, faults.get(finding.value)), self.doubts
                )
                if cause.module not in blamed:
                    self.findings.append((finding, cause))
                blamed.add(cause.module)

    @property
    def rounding(self) -> float:
        """The error that no value is blamed for by its size."""
        return 0.0 if self.exact else self.precision.rounding

    def observation(self, leaf: Leaf) -> Observation | None:
        """What is known of a tensor of the target run; None if it has no partner."""
        return self.graph.at.get(leaf)

    @cached_property
    def methods(self) -> Counter[str]:
        measured = (value.difference for value in self.observations if value.target and value.golden)
        return Counter(difference.method for difference in measured if difference.relation != "unknown")


def _objections(pairing: Pairing, plugins: Plugins, doubts: list[Doubt]) -> dict[Call, list[Objection]]:
    found: dict[Call, list[Objection]] = {}
    for mismatch in rate_mismatches(pairing):
        found.setdefault(mismatch.call, []).append(DropoutObjection.of(mismatch))
    pairs = [CallPair(call, other, pairing) for call, other in pairing.partner.items() if not call.is_backward]
    for comparator in plugins.comparators():
        failures: dict[Call, Exception] = {}
        for call_pair in pairs:
            try:
                if objections := comparator.objections(call_pair):
                    found.setdefault(call_pair.target, []).extend(objections)
            except Exception as error:  # a plugin can fail in any way, and the other calls are still worth its look
                failures[call_pair.target] = error
        if failures:
            call, failure = next(iter(failures.items()))
            message = f"the comparator {type(comparator).__name__} failed on {call.name} ({failure!r:.200})"
            doubts.append(Doubt("comparator_failed", message, "fix or uninstall its plugin, or report this"))
    for name in plugins.lost_comparators:
        message = f"the plugin {name!r} failed ({plugins.broken[name]:.200}), so its comparators did not run"
        doubts.append(Doubt("comparator_failed", message, "fix or uninstall it"))
    return found
