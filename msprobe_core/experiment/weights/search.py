"""Make a pairing's choices by trying them. An option is taken if the values show it to be better than all others."""

import math
from collections.abc import Callable, Hashable, Iterator
from itertools import islice
from typing import NamedTuple

from msprobe_core.experiment.weights.probe import Distance, Distances
from msprobe_core.experiment.weights.proposal import EVERY_CLUSTER, Decisions, Proposal
from msprobe_core.experiment.weights.recipes import Recipe
from msprobe_core.experiment.weights.slots import Slot

Changes = dict[Slot, Recipe]
"""In what another pairing differs from the best."""

_MOST_TRIED = 128  # passes for one cluster
_ROUNDS = 2  # a cluster may be readable only once another is right
_CLEAR_RATIO = 4
_CLEAR_MARGIN = 0.15
_CHANCE = 4  # standard deviations of the cosine of unrelated values


class PairingCandidate(NamedTuple):
    decisions: Decisions
    proposal: Proposal
    is_named: bool
    """Whether it agrees with all that the names say."""


class Rivals(NamedTuple):
    """The other ways of pairing that were tried."""

    ties: list[Changes]
    """Those that the values do not rule out."""
    beaten: list[Changes]
    against_names: list[Changes]
    """Those that fit the values better, but not the names. The target then has a fault that they would hide."""


class ChoiceSearch:
    def __init__(self, propose: Callable[[Decisions], Proposal], measure: Callable[[Proposal], Distances]) -> None:
        self._propose, self._measure = propose, measure

    def run(self) -> tuple[Proposal, Rivals]:
        decisions: Decisions = {}
        decided: dict[Hashable, Rivals] = {}
        for _ in range(_ROUNDS):
            choices = self._propose(decisions).choices
            clusters = dict.fromkeys(choice.cluster for choice in choices if choice.cluster != EVERY_CLUSTER)
            for cluster in clusters:
                if cluster not in decided or decided[cluster].ties or decided[cluster].against_names:
                    decisions, decided[cluster] = self._decide(cluster, decisions)
        rivals = Rivals([], [], [])
        for cluster in clusters:
            for all_found, found in zip(rivals, decided[cluster]):
                all_found += found
        return self._propose(decisions), rivals

    def _decide(self, cluster: Hashable, decisions: Decisions) -> tuple[Decisions, Rivals]:
        candidates = list(islice(self._candidates(cluster, decisions, frozenset(), True), _MOST_TRIED + 1))
        named = [candidate for candidate in candidates if candidate.is_named]
        best = min(named, key=lambda candidate: self._total(candidate.proposal))
        distances, rivals = self._measure(best.proposal), Rivals([], [], [])
        is_exact = not any(distance.value for distance in distances.values())
        may_be_best = is_exact or len(candidates) <= _MOST_TRIED  # else the right one may not have been tried
        for _, rival, is_named in candidates:
            own = best.proposal.recipes
            changes = {slot: recipe for slot, recipe in rival.recipes.items() if recipe != own.get(slot, recipe)}
            if changes and is_named:
                is_beaten = may_be_best and _is_better(distances, self._measure(rival))
                (rivals.beaten if is_beaten else rivals.ties).append(changes)
            is_reordered = bool(changes) and all(changes[slot].groups == own[slot].groups for slot in changes)
            if is_reordered and not (is_named or is_exact) and _is_better(self._measure(rival), distances):
                rivals.against_names.append(changes)
        return best.decisions, rivals

    def _candidates(
        self, cluster: Hashable, decisions: Decisions, made: frozenset[Hashable], is_named: bool
    ) -> Iterator[PairingCandidate]:
        """Each way of making the cluster's choices. One choice decides which come after it."""
        proposal = self._propose(decisions)
        left = (choice for choice in proposal.choices if choice.cluster in (cluster, EVERY_CLUSTER))
        choice = next((choice for choice in left if choice.key not in made), None)
        if choice is None:
            yield PairingCandidate(decisions, proposal, is_named)
            return
        for option in range(choice.options):
            more = {**decisions, choice.key: option}
            yield from self._candidates(cluster, more, made | {choice.key}, is_named and option < choice.named)

    def _total(self, proposal: Proposal) -> float:
        """How much agrees. The root lets a small difference count beside the noise of a large one."""
        return sum(math.sqrt(distance.value) - 1 for distance in self._measure(proposal).values())


def _is_better(ours: Distances, theirs: Distances) -> bool:
    """Clearly nearer to the golden values somewhere, and clearly further nowhere."""
    pairs = [(ours[place], theirs[place]) for place in ours.keys() & theirs.keys()]
    return any(_is_nearer(own, other) for own, other in pairs) and not any(_is_nearer(b, a) for a, b in pairs)


def _is_nearer(own: Distance, other: Distance) -> bool:
    """Chance moves two distances apart in proportion to their size."""
    further = min(other.value, 1)
    margin = max(_CLEAR_MARGIN, _CHANCE / math.sqrt(own.size)) * min(own.value + further, 1)
    return _CLEAR_RATIO * own.value < other.value or further - own.value > margin
