"""The evidence that two calls, one of each run, are the same call."""

import math
import re
from collections.abc import Hashable
from typing import NamedTuple

from msprobe_core.compare.measure import estimate, statistics_error
from msprobe_core.compare.side import INPUTS, Side
from msprobe_core.dump.model import Call, Leaf

AGREE = 0.15
"""Tensors closer than this are the same tensor: above bfloat16's drift, far below the √2 of unrelated ones."""
ENOUGH = 2.0
"""The score that pairs two calls: more than any one weak sign gives."""

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_backbone)(\.|$)")


def bare_path(call: Call) -> str:
    """A module's path without what DDP, FSDP, compile and checkpoint wrappers add."""
    return _WRAPPERS.sub("", call.module).rstrip(".")


def agree(target: Leaf, golden: Leaf) -> bool:
    difference = estimate(target, golden)
    # Statistics alone are blind to order, so they must match far more closely to mean as much.
    return difference.error < (AGREE / 5 if difference.method == "statistics" else AGREE)


class Weights(NamedTuple):
    """The parameters that a module's call uses, its children's included."""

    size: int
    largest: Leaf | None


class Traits:
    """What is compared of the calls of one run."""

    def __init__(self, side: Side) -> None:
        self.side = side
        self._weights: dict[Call, Weights] = {}

    def weights(self, call: Call) -> Weights:
        if call not in self._weights:
            parts = [Weights(leaf.size, leaf) for leaf in call.tensors("parameters")]
            parts += [self.weights(child) for child in self.side.children.get(call, ()) if child.kind == "module"]
            leaves = [part.largest for part in parts if part.largest is not None]
            largest = max(leaves, key=lambda leaf: (leaf.size, leaf.norm), default=None)
            self._weights[call] = Weights(sum(part.size for part in parts), largest)
        return self._weights[call]

    def name(self, call: Call) -> Hashable:
        return (call.kind, self.side.op(call), bare_path(call) if call.kind == "module" else "")

    def keys(self, call: Call) -> list[Hashable]:
        """Where to look for a call's partner: it shares at least one of these keys."""
        family = self.side.op(call) if call.kind == "api" else ""
        keys: list[Hashable] = [family, self.name(call)]
        keys += [(family, *_magnitude(leaf)) for leaf in call.tensors("output")[:1]]
        if call.kind == "module":
            largest = self.weights(call).largest
            keys += [("path", bare_path(call))] + ([] if largest is None else [("weight", *_magnitude(largest))])
        return keys


def _magnitude(leaf: Leaf) -> tuple[int, int]:
    return leaf.size, round(50 * math.log(leaf.norm)) if leaf.norm else 0


def score(target: Call, golden: Call, ours: Traits, theirs: Traits) -> float:
    """Higher for likelier partners. API calls come here only with others of their op."""
    points = _value_points(target, golden) + 0.25 * (bool(target.backward) == bool(golden.backward))
    if target.kind == "api":
        return points + 0.25 * (target.source == golden.source) + 0.25 * (bare_path(target) == bare_path(golden))
    if not _same_extent(target, golden, ours, theirs):
        return -math.inf
    path, other_path = bare_path(target), bare_path(golden)
    same_name = path.rpartition(".")[2] == other_path.rpartition(".")[2]
    points += 1.25 * (path == other_path) + 0.5 * same_name + 1.0 * (ours.side.op(target) == theirs.side.op(golden))
    return points + _weight_points(ours.weights(target), theirs.weights(golden))


def _same_extent(target: Call, golden: Call, ours: Traits, theirs: Traits) -> bool:
    """False where one module may be only a part of the other. Little is lost: unpaired modules are looked into."""
    nested = [any(child.kind == "module" for child in call.children) for call in (target, golden)]
    if not any(nested):
        return True
    if _share(ours.weights(target), theirs.weights(golden)) < 0.9:
        return False
    ends = zip(target.tensors("output")[:1], golden.tensors("output")[:1])
    return all(nested) or all(agree(*pair) for pair in ends)


def _share(ours: Weights, theirs: Weights) -> float:
    return min(ours.size, theirs.size) / max(ours.size, theirs.size) if ours.size or theirs.size else 1.0


def _value_points(target: Call, golden: Call) -> float:
    outputs, other_outputs = target.tensors("output"), golden.tensors("output")
    points = 0.0
    if outputs and other_outputs:
        points += 0.25 * (outputs[0].size == other_outputs[0].size)
        if agree(outputs[0], other_outputs[0]):
            # Closer is better: a residual stream changes little from one call to the next.
            points += 2.5 - 2 * estimate(outputs[0], other_outputs[0]).error
    inputs, other_inputs = target.tensors(*INPUTS)[:4], golden.tensors(*INPUTS)[:4]
    if inputs and other_inputs:
        found = sum(any(agree(leaf, other) for other in other_inputs) for leaf in inputs)
        points += (1.75 if target.kind == "api" else 1.0) * found / len(inputs)
    return points


def _weight_points(ours: Weights, theirs: Weights) -> float:
    if ours.largest is None or theirs.largest is None:
        return 0.0 if ours.largest is theirs.largest else -3.0
    if ours.largest.shape != theirs.largest.shape and _share(ours, theirs) < 0.7:
        return -3.0
    points = 0.5 + 0.25 * (ours.size == theirs.size)
    if ours.largest.size != theirs.largest.size:
        return points
    # By statistics, so that a transposed weight counts; bfloat16 moves each by under 0.4%.
    same = (statistics_error(ours.largest, theirs.largest) or 0.0) < 5e-3
    high, low = ours.largest.statistics[:2]
    return points + same * (0.5 if high == low else 3.0)  # untrained norms all have the same weights
