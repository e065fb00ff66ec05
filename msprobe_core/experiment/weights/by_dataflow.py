"""Pair weights by their place in the computation. Where several have the same place, as q, k and v do, choose."""

import math
from collections.abc import Callable, Hashable
from itertools import permutations

from msprobe_core.experiment.weights import fusion
from msprobe_core.experiment.weights.by_names import fits
from msprobe_core.experiment.weights.dataflow import Dataflow, Use
from msprobe_core.experiment.weights.fusion import Unit
from msprobe_core.experiment.weights.proposal import PairingChoice, Proposal
from msprobe_core.numerics.grouping import grouped
from msprobe_core.ops.paths import INDEX

_LANDMARKS = 32  # the latest pairs: those among a weight's ancestors tell which branch it is on
_MOST_RIVALS = 4  # more layers side by side are experts, and their numbers pair them

Key = Callable[[Unit, bool], Hashable]
"""Takes a unit, and whether it is golden. Partners have equal keys."""


class DataflowPairing:
    def __init__(self, proposal: Proposal, flow: Dataflow, ours: list[Unit], theirs: list[Unit]) -> None:
        self._proposal, self._flow = proposal, flow
        self._ours = sorted(ours, key=self._order)
        self._pools = [
            grouped(sorted(side, key=self._order), lambda unit: fusion.unit_form(unit, flow)) for side in (ours, theirs)
        ]
        self._landmarks: list[tuple[int, int]] = []
        """The bit of each weight of the target that has a partner, and the partner's."""
        self._clusters: dict[int, str] = {}
        self._earlier: dict[tuple[str, ...], tuple[str, ...]] = {}
        """The golden patterns that the target's were paired with in earlier layers."""

    def pair(self) -> None:
        known = self._proposal.partners().items()
        named = [(self._flow.uses[a], self._flow.uses[b]) for a, b in known if {a, b} <= self._flow.uses.keys()]
        named.sort(reverse=True)
        for unit in self._ours:
            use = self._use(unit)
            while named and named[-1][0].turn < use.turn:
                own, other = named.pop()
                self._landmarks.append((own.bit, other.bit))
            if self._proposal.is_free(unit[0]):
                self._pair_unit(unit, self._clusters.setdefault(use.ancestors, unit[0].pattern))

    def _pair_unit(self, unit: Unit, cluster: Hashable) -> None:
        form = fusion.unit_form(unit, self._flow)
        peers, pool = ([other for other in pools[form] if self._proposal.is_free(other[0])] for pools in self._pools)
        peers, options = self._in_same_place(unit, peers, pool)
        # The names come first: where they and the dataflow disagree, the target has a fault that must stay.
        _, by_name = _narrowed(unit, peers, options, lambda other, _: fusion.unit_roles(other) or other)
        _, by_branch = _narrowed(unit, peers, options, self._branch)
        named = [other for other in by_name if other in by_branch] or by_name
        options = named + [other for other in by_branch if other not in named]
        options = [other for other in options if self._fit(unit, other)]
        if not options:
            return
        key = _patterns(unit), tuple(map(_patterns, options))
        count = sum(other in named for other in options) or len(options)
        partner = options[self._proposal.choose(PairingChoice(key, cluster, len(options), count, unit))]
        reason = "order of calls" if len(options) == 1 else "name" if count == 1 else "values"
        self._landmarks.append((self._use(unit).bit, self._use(partner).bit))
        self._earlier[_patterns(unit)] = _patterns(partner)
        if len(unit) == len(partner) == 1:
            self._proposal.pair(unit[0], partner[0], reason)
        else:
            self._fuse(unit, partner, cluster)
        for slot in unit:
            recipe = self._proposal.recipes[slot]
            sources = [self._proposal.goldens[name] for name in recipe.golden]
            self._proposal.follow(slot, sources, recipe, self._proposal.reasons[slot])

    def _in_same_place(self, unit: Unit, peers: list[Unit], pool: list[Unit]) -> tuple[list[Unit], list[Unit]]:
        """Of the free weights of its form: the target's that may run where it does, and the golden ones that may."""
        if len(unit[0].axes) < 2:
            # A vector named `weight` cannot pair with one named `bias`, but may pair with an unusual name such as `g`.
            if label := _usual_label(unit, False):
                peers = [other for other in peers if _usual_label(other, False) in (label, None)]
                pool = [other for other in pool if _usual_label(other, True) in (label, None)]
            peers, pool = _narrowed(unit, peers, pool, _usual_label)
        if len(peers) != len(pool):
            peers, pool = self._across_gap(unit, peers, pool)
        ready, golden_ready = self._ready(peers, 0), self._ready(pool, 0)
        if len(ready) != len(golden_ready):  # as in `x @ (a @ b)` against `x @ a @ b`
            golden_ready = self._ready(pool, len(ready) - 1)
        if len(golden_ready) > _MOST_RIVALS:
            return _narrowed(unit, ready, golden_ready, lambda other, _: tuple(INDEX.findall(other[0].name)[-1:]))
        return ready, golden_ready

    def _across_gap(self, unit: Unit, peers: list[Unit], pool: list[Unit]) -> tuple[list[Unit], list[Unit]]:
        """One model leaves a layer out, so the next in line need not be the partner."""
        branch = self._branch(unit, False)
        peers = [other for other in peers if self._branch(other, False) == branch]
        pool = [other for other in pool if self._branch(other, True) == branch]
        if as_before := [other for other in pool if _patterns(other) == self._earlier.get(_patterns(unit))]:
            return [unit], as_before
        # If one of two like layers in a row is left out, nothing tells which.
        return peers, pool if self._in_a_row(peers) == self._in_a_row(pool) else []

    def _in_a_row(self, units: list[Unit]) -> int:
        """How many have no weight between them but their own layers'."""
        count = passed = 0
        for unit in units:
            if count and self._use(unit).ancestors & ~passed:
                break
            mates = (mate for slot in unit for mate in self._proposal.module_of(slot) if mate in self._flow.uses)
            passed |= self._use(unit).ancestors | sum({self._flow.uses[mate].bit for mate in mates})
            count += 1
        return count

    def _ready(self, units: list[Unit], allowed: int) -> list[Unit]:
        """Those that come after at most `allowed` of the others."""
        uses = [self._use(unit) for unit in units]
        bits = sum(use.bit for use in uses)
        return [unit for unit, use in zip(units, uses) if (use.ancestors & bits).bit_count() <= allowed]

    def _branch(self, unit: Unit, is_golden: bool) -> Hashable:
        ancestors = self._use(unit).ancestors
        return tuple(bool(ancestors & bits[is_golden]) for bits in self._landmarks[-_LANDMARKS:])

    def _fit(self, unit: Unit, other: Unit) -> bool:
        if len(unit) == len(other) == 1:
            return fits(unit[0], other[0])
        return min(len(unit), len(other)) == 1

    def _fuse(self, unit: Unit, partner: Unit, cluster: Hashable) -> None:
        (fused,), parts = (unit, partner) if len(unit) == 1 else (partner, unit)
        orders = list(permutations(parts))
        named = [order for order in orders if tuple(role for slot in order for role in slot.roles) == fused.roles]
        orders = named + [order for order in orders if order not in named]
        counts = fusion.group_counts(parts, self._flow)
        key = _patterns(unit), _patterns(partner), len(counts)
        order = self._proposal.choose(PairingChoice((key, "order"), cluster, len(orders), len(named or orders), unit))
        count = self._proposal.choose(PairingChoice((key, "groups"), cluster, len(counts), len(counts), unit))
        recipes = fusion.fused_recipes(fused, orders[order], counts[count], len(unit) == 1, self._flow)
        for slot, recipe in recipes.items():
            self._proposal.add(slot, recipe, "values")

    def _use(self, unit: Unit) -> Use:
        return self._flow.uses[unit[0]]

    def _order(self, unit: Unit) -> tuple[int, int, bool]:
        """Within one call a matrix comes before its bias, which then follows it."""
        return self._use(unit).turn, -math.prod(unit[0].shape), unit[0].label != "weight"


def _narrowed(unit: Unit, peers: list[Unit], options: list[Unit], key: Key) -> tuple[list[Unit], list[Unit]]:
    """Those with the unit's key, if both models have equally many."""
    own = key(unit, False)
    mine = [other for other in peers if key(other, False) == own]
    yours = [other for other in options if key(other, True) == own]
    return (mine, yours) if len(mine) == len(yours) > 0 else (peers, options)


def _usual_label(unit: Unit, is_golden: bool) -> Hashable:
    return unit[0].label if unit[0].has_usual_label else None


def _patterns(unit: Unit) -> tuple[str, ...]:
    return tuple(slot.pattern for slot in unit)
