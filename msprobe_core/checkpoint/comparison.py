"""Pair the weights of two checkpoints by name, then by content, and relate each pair."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from difflib import SequenceMatcher
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from msprobe_core.checkpoint.measures import difference, gaps, line_hashes, narrowest, profile
from msprobe_core.checkpoint.names import numbers, pair_by_name, template
from msprobe_core.checkpoint.relations import WORST_FIRST, Relation, relate, same_values
from msprobe_core.checkpoint.weights import Weight
from msprobe_core.numerics.dtypes import Array

Weights = dict[str, Weight]

_LARGEST_GAP = 0.02  # between the profiles of a weight and its copy: a few roundings to bfloat16
_UNRELATED = 0.5  # the cosine below which a weight may hold another's values
_MOST_CANDIDATES = 3


class Finding(NamedTuple):
    """A name is empty on the side that lacks the weight. The parts of a fused weight are joined by ` + `."""

    target: str
    golden: str
    relation: Relation


def compare_weights(target: Weights, golden: Weights) -> list[Finding]:
    """A finding for every weight, worst first."""
    findings = _Pairing(target, golden).findings()
    for side, weights in (("target", target), ("golden", golden)):
        for name, weight in weights.items():
            if any(other.shape != weight.shape or not difference(other, weight).is_zero for other in weight.replicas):
                relation = Relation("differs", f"the {side} checkpoint's shards hold different copies of it")
                findings = [
                    one._replace(relation=relation) if name in getattr(one, side).split(" + ") else one
                    for one in findings
                ]

    def severity(finding: Finding) -> tuple[int, float]:
        status, _, measured = finding.relation
        is_measured = status == "differs" and measured and not measured.nonfinite
        return WORST_FIRST.index(status), -(measured.relative if measured and is_measured else float("inf"))

    return sorted(findings, key=severity)


class _Pairing:
    def __init__(self, target: Weights, golden: Weights) -> None:
        self._target, self._golden = target, golden
        self._profile = cache(profile)
        self._pairs: dict[str, Finding] = {}
        """By target name."""

    def findings(self) -> list[Finding]:
        for pair in pair_by_name(self._target, self._golden).items():
            self._pair(*pair)
        self._find_misplaced()
        named = set(self._pairs)
        self._pair_by_content(lenient=False)
        self._pair_by_analogy(self._pairs.keys() - named)
        self._check_order(self._pairs.keys() - named)
        self._pair_by_content(lenient=True)
        ours, theirs = self._unpaired()
        found = [*self._pairs.values()]
        found += [Finding(whole, parts, relation) for whole, parts, relation in _fusions(ours, theirs, "golden")]
        found += [Finding(parts, whole, relation) for whole, parts, relation in _fusions(theirs, ours, "target")]
        found += [Finding(name, "", self._one_sided(name, self._target, "extra")) for name in ours]
        return found + [Finding("", name, self._one_sided(name, self._golden, "missing")) for name in theirs]

    def _pair(self, ours: str, theirs: str, relation: Relation | None = None) -> None:
        self._pairs[ours] = Finding(ours, theirs, relation or relate(self._target[ours], self._golden[theirs]))

    def _unpaired(self) -> tuple[Weights, Weights]:
        taken = {finding.golden for finding in self._pairs.values()}
        ours = {name: weight for name, weight in self._target.items() if name not in self._pairs}
        return ours, {name: weight for name, weight in self._golden.items() if name not in taken}

    def _is_constant(self, weight: Weight) -> bool:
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
            return sorted(near, key=lambda other: (near[other], _name_distance(name, other)))[:_MOST_CANDIDATES]

        return find

    def _find_misplaced(self) -> None:
        candidates_of = self._candidate_finder(self._golden)
        for ours, theirs, (status, _, measured) in list(self._pairs.values()):
            weight = self._target[ours]
            if status == "differs" and measured and (measured.cosine or 0) < _UNRELATED:
                for other in [] if self._is_constant(weight) else candidates_of(ours):
                    if other != theirs and relate(weight, self._golden[other]).status != "differs":
                        self._pair(ours, theirs, Relation("misplaced", f"it holds the golden {other}", measured))
                        break

    def _pair_by_content(self, lenient: bool) -> None:
        """`lenient` also pairs weights that are only near, and constant ones, whose values do not tell them apart."""
        ours, theirs = self._unpaired()
        candidates_of = self._candidate_finder(theirs)
        for name, weight in ours.items():
            for other in candidates_of(name) if lenient or not self._is_constant(weight) else ():
                relation = relate(weight, theirs[other])
                is_near = lenient and relation.measured and relation.measured.relative < 0.1
                if relation.status != "differs" or is_near:
                    self._pair(name, other, _renamed(relation))
                    del theirs[other]
                    break

    def _pair_by_analogy(self, renamed: set[str]) -> None:
        """A weight whose values have changed is renamed as the same weight of the other layers is."""
        pairs = [(name, self._pairs[name].golden) for name in sorted(renamed)]
        known = {template(name): template(other) for name, other in pairs if numbers(name) == numbers(other)}
        ours, theirs = self._unpaired()
        by_place = {(template(other), numbers(other)): other for other in theirs}
        for name in ours:
            if other := by_place.pop((known.get(template(name), ""), numbers(name)), None):
                self._pair(name, other, _renamed(relate(ours[name], theirs[other])))

    def _check_order(self, renamed: set[str]) -> None:
        """Layers may be renamed and renumbered, but must keep their order."""
        groups = defaultdict(list)
        for name in sorted(renamed, key=numbers):
            groups[template(name), template(self._pairs[name].golden)].append(self._pairs[name])
        for group in groups.values():
            for finding, due in zip(group, sorted((finding.golden for finding in group), key=numbers)):
                if finding.golden != due:
                    relation = Relation("misplaced", f"it holds the golden {finding.golden}")
                    self._pair(finding.target, due, relation)

    def _one_sided(self, name: str, side: Weights, status: str) -> Relation:
        """Some formats store a tied weight, such as an embedding that is also the output layer, once."""
        weight, is_target = side[name], status == "extra"
        for other in [] if numbers(name) else [one.target if is_target else one.golden for one in self._pairs.values()]:
            if _is_copy(side[other], weight) and not self._is_constant(weight):
                return Relation("tied", f"only the {'target' if is_target else 'golden'} has this copy of {other}")
        if is_target:
            return Relation("extra", "the golden checkpoint lacks it")
        return Relation("missing", "the target checkpoint lacks it")


def _fusions(wholes: Weights, parts: Weights, side: str) -> Iterator[tuple[str, str, Relation]]:
    """Weights whose rows or columns are those of smaller ones. What it finds is taken out of both dicts."""
    hashes = cache(line_hashes)

    @cache
    def by_first_line(width: int, dtype: np.dtype[Any]) -> dict[int, list[tuple[str, int]]]:
        index = defaultdict(list)
        for other, part in parts.items():
            for along in (along for along, count in enumerate(part.shape) if part.size == count * width > 0):
                index[int(hashes(part, dtype)[along][0])].append((other, along))
        return index

    for name, whole in list(wholes.items()):
        dtype = narrowest(whole, *parts.values())
        for axis, length in enumerate(whole.shape if whole.size else ()):
            index = by_first_line(whole.size // length, dtype)
            lines = hashes(whole, dtype)[axis].tolist() if index else []
            owners = [""] * length
            candidates = [candidate for line in dict.fromkeys(lines) for candidate in index.get(line, ())]
            for other, along in sorted(candidates, key=lambda candidate: _name_distance(name, candidate[0])):
                if other in parts and parts[other].size < whole.size and other not in owners:
                    label = other + " (transposed)" * (along != axis)
                    _claim(owners, lines, hashes(parts[other], dtype)[along].tolist(), label)
            if labels := list(filter(None, dict.fromkeys(owners))):
                names = [label.removesuffix(" (transposed)") for label in labels]
                for used, weights in ((name, wholes), *((other, parts) for other in set(names))):
                    del weights[used]
                yield name, " + ".join(names), _describe_fusion(owners, labels, axis, side)
                break


def _claim(owners: list[str], whole: list[int], part: list[int], label: str) -> None:
    """Give the label to the first free lines that are those of `part` in their order, if there are such."""
    places, remaining = [], iter(enumerate(whole))
    for line in part:
        if (place := next((at for at, found in remaining if found == line and not owners[at]), None)) is None:
            return
        places.append(place)
    for place in places:
        owners[place] = label


def _describe_fusion(owners: list[str], labels: list[str], axis: int, side: str) -> Relation:
    runs = [label for label, _ in groupby(owners) if label]
    how = f"{'interleaves' if len(runs) > len(labels) else 'joins'} the {side} {', '.join(labels)} along axis {axis}"
    if not (unknown := owners.count("")):
        return Relation("fused", f"it {how}")
    rest = f"{unknown} of its {len(owners)} slices along axis {axis} are in no {side} weight"
    if len(labels) == 1:
        return Relation("resized", f"it holds the {side} {labels[0]}, and {rest}")
    return Relation("differs", f"it {how}, but {rest}")


def _is_copy(first: Weight, second: Weight) -> bool:
    return first.shape == second.shape and (first.pieces == second.pieces or same_values(first, second) == "")


def _renamed(relation: Relation) -> Relation:
    return relation._replace(status="renamed") if relation.status == "equal" else relation


def _name_distance(first: str, second: str) -> tuple[bool, float]:
    return numbers(first) != numbers(second), -SequenceMatcher(None, first, second).quick_ratio()
