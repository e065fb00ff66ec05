"""Pair the weights of two checkpoints by name, then by content, and relate each pair."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache

import numpy as np

from msprobe_core.checkpoint.consistency import with_breaches
from msprobe_core.checkpoint.findings import WeightFinding, Weights
from msprobe_core.checkpoint.fusions import find_fusions
from msprobe_core.checkpoint.measures import gaps, profile
from msprobe_core.checkpoint.moved_scales import with_moved_scales
from msprobe_core.checkpoint.names import name_distance, numbers, pair_by_name, pattern
from msprobe_core.checkpoint.relations import Relation, relate, same_values
from msprobe_core.checkpoint.weights import StoredWeight
from msprobe_core.numerics.dtypes import Array

_LARGEST_GAP = 0.02  # between the profiles of a weight and its copy: a few roundings to bfloat16
_UNRELATED = 0.5  # the cosine below which a weight may hold another's values
_MOST_CANDIDATES = 3


def pair_weights(target: Weights, golden: Weights) -> list[WeightFinding]:
    """A finding for every weight."""
    return _Pairing(target, golden).findings()


class _Pairing:
    def __init__(self, target: Weights, golden: Weights) -> None:
        self._target, self._golden = target, golden
        self._profile = cache(profile)
        self._pairs: dict[str, WeightFinding] = {}
        """By target name."""
        self._fused: list[WeightFinding] = []

    def findings(self) -> list[WeightFinding]:
        for pair in pair_by_name(self._target, self._golden).items():
            self._pair(*pair)
        self._find_misplaced()
        named = set(self._pairs)
        self._pair_by_content(lenient=False)
        self._pair_by_analogy(self._pairs.keys() - named)
        # Zeros fit anywhere, so the biases of fused matrices are taken before the constant weights are paired.
        self._fuse(is_deferred=self._is_constant)
        self._pair_by_content(lenient=True)
        self._check_order(self._pairs.keys() - named)
        self._fuse(is_deferred=lambda weight: not self._is_constant(weight))
        ours, theirs = self._unpaired()
        found = [*self._pairs.values(), *self._fused]
        found += [WeightFinding(name, "", self._one_sided(name, self._target, "extra")) for name in ours]
        found += [WeightFinding("", name, self._one_sided(name, self._golden, "missing")) for name in theirs]
        found = with_moved_scales(found, self._target, self._golden)
        return with_breaches(found, self._target, self._golden, self._is_constant)

    def _pair(self, ours: str, theirs: str, relation: Relation | None = None) -> None:
        self._pairs[ours] = WeightFinding(ours, theirs, relation or relate(self._target[ours], self._golden[theirs]))

    def _fuse(self, is_deferred: Callable[[StoredWeight], bool]) -> None:
        ours, theirs = self._unpaired()
        if ours and theirs:
            self._fused += find_fusions(ours, theirs, is_target=True, is_deferred=is_deferred)
            self._fused += find_fusions(theirs, ours, is_target=False, is_deferred=is_deferred)

    def _unpaired(self) -> tuple[Weights, Weights]:
        links = [link for finding in (*self._pairs.values(), *self._fused) for link in finding.links()]
        our_taken, their_taken = {link[0] for link in links}, {link[1] for link in links}
        ours = {name: weight for name, weight in self._target.items() if name not in our_taken}
        return ours, {name: weight for name, weight in self._golden.items() if name not in their_taken}

    def _is_constant(self, weight: StoredWeight) -> bool:
        return self._profile(weight).high == self._profile(weight).low

    def _candidate_finder(self, weights: Weights) -> Callable[[str], list[str]]:
        """Finds for a target name those of `weights` that have its profile, the likeliest first."""

        @cache
        def of_size(size: int) -> tuple[list[str], Array]:
            names = [name for name, weight in weights.items() if weight.size == size]
            return names, np.reshape([self._profile(weights[name]) for name in names], (-1, 4))

        def find(name: str) -> list[str]:
            names, profiles = of_size(self._target[name].size)
            found = gaps(self._profile(self._target[name]), profiles).round(9) if names else np.empty(0)
            near = {names[at]: found[at] for at in np.flatnonzero(found <= _LARGEST_GAP) if names[at] in weights}
            return sorted(near, key=lambda other: (near[other], name_distance(name, other)))[:_MOST_CANDIDATES]

        return find

    def _find_misplaced(self) -> None:
        candidates_of = self._candidate_finder(self._golden)
        for ours, theirs, (status, _, measured), _ in list(self._pairs.values()):
            weight = self._target[ours]
            if (
                status == "differs"
                and measured
                and (measured.cosine or 0) < _UNRELATED
                and not self._is_constant(weight)
            ):
                for other in candidates_of(ours):
                    if other != theirs and relate(weight, self._golden[other]).status != "differs":
                        self._pair(ours, theirs, Relation("misplaced", f"it holds the golden {other}", measured))
                        break

    def _pair_by_content(self, lenient: bool) -> None:
        """`lenient` also pairs weights that are only near, and constant ones, whose values do not tell them apart."""
        ours, theirs = self._unpaired()
        candidates_of = self._candidate_finder(theirs)
        for name, weight in ours.items():
            if not lenient and self._is_constant(weight):
                continue
            for other in candidates_of(name):
                relation = relate(weight, theirs[other])
                is_near = lenient and relation.measured and relation.measured.relative < 0.1
                if relation.status != "differs" or is_near:
                    self._pair(name, other, _renamed(relation))
                    del theirs[other]
                    break

    def _pair_by_analogy(self, renamed: set[str]) -> None:
        """A weight whose values have changed is renamed as the same weight of the other layers is."""
        pairs = [(name, self._pairs[name].golden) for name in sorted(renamed)]
        known = {pattern(name): pattern(other) for name, other in pairs if numbers(name) == numbers(other)}
        ours, theirs = self._unpaired()
        by_place = {(pattern(other), numbers(other)): other for other in theirs}
        for name in ours:
            if other := by_place.pop((known.get(pattern(name), ""), numbers(name)), None):
                self._pair(name, other, _renamed(relate(ours[name], theirs[other])))

    def _check_order(self, renamed: set[str]) -> None:
        """Layers may be renamed and renumbered, but must keep their order."""
        groups = defaultdict(list)
        for name in sorted(renamed, key=numbers):
            groups[pattern(name), pattern(self._pairs[name].golden)].append(self._pairs[name])
        for group in groups.values():
            for finding, due in zip(group, sorted((finding.golden for finding in group), key=numbers)):
                if finding.golden != due:
                    relation = _renamed(relate(self._target[finding.target], self._golden[due]))
                    if relation.status == "differs" and finding.relation.status != "differs":
                        relation = Relation("misplaced", f"it holds the golden {finding.golden}")
                    self._pair(finding.target, due, relation)

    def _one_sided(self, name: str, side: Weights, status: str) -> Relation:
        """Some formats store a tied weight, such as an embedding that is also the output layer, once."""
        weight, is_target = side[name], status == "extra"
        paired = (finding.target if is_target else finding.golden for finding in self._pairs.values())
        if not numbers(name):
            for other in paired:
                if _is_copy(side[other], weight) and not self._is_constant(weight):
                    return Relation("tied", f"only the {'target' if is_target else 'golden'} has this copy of {other}")
        if is_target:
            return Relation("extra", "the golden checkpoint lacks it")
        return Relation("missing", "the target checkpoint lacks it")


def _is_copy(first: StoredWeight, second: StoredWeight) -> bool:
    return first.shape == second.shape and (first.pieces == second.pieces or same_values(first, second) == "")


def _renamed(relation: Relation) -> Relation:
    return relation._replace(status="renamed") if relation.status == "equal" else relation
