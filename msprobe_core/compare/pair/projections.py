"""Projections of one input that one run fuses and the other keeps apart, such as `qkv` against `q`, `k` and `v`."""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from msprobe_core.compare.pair.run import INPUTS, Side, content_of
from msprobe_core.dump.records import Call
from msprobe_core.ops.traits import Trait

_SAME_NORM = 5e-3  # bfloat16 moves a norm by under 0.4%


class Regrouping(NamedTuple):
    """All the projections of one input, in each run."""

    ours: list[Call]
    theirs: list[Call]

    def other_norms(self) -> tuple[str, float, float] | None:
        """The weights or the biases, if their norms differ when taken together. Their order does not matter to that."""
        for name, is_matrix in (("weights", True), ("biases", False)):
            ours, theirs = _norm(self.ours, is_matrix), _norm(self.theirs, is_matrix)
            if not math.isclose(ours, theirs, rel_tol=_SAME_NORM):
                return name, ours, theirs
        return None


class Projections:
    """Those of one run, by their input."""

    def __init__(self, side: Side) -> None:
        by_input: dict[Hashable, list[Call]] = defaultdict(list)
        self._groups: dict[Call, list[Call]] = {}
        for call in side.calls:
            if _is_projection(call, side):
                self._groups[call] = by_input[call.kind, content_of(call.tensors(*INPUTS)[0])]
                self._groups[call].append(call)

    def regrouping(self, call: Call, other: Call, golden: "Projections") -> Regrouping | None:
        """None unless the runs make as many values in another number of calls, which a wrong width does not."""
        ours, theirs = self._groups.get(call, []), golden._groups.get(other, [])
        return Regrouping(ours, theirs) if len(ours) != len(theirs) and _size(ours) == _size(theirs) else None


def _is_projection(call: Call, side: Side) -> bool:
    if call.kind == "api":
        multiplies = Trait.PRODUCTS in side.traits(call)
    else:
        is_layer = all(child.kind != "module" for child in call.children)
        multiplies = is_layer and any(len(leaf.shape) > 1 for leaf in call.tensors("parameters"))
    return multiplies and bool(call.tensors(*INPUTS)) and bool(call.tensors("output"))


def _size(calls: list[Call]) -> int:
    return sum(call.tensors("output")[0].size for call in calls)


def _norm(calls: list[Call], is_matrix: bool) -> float:
    """An op takes its weights after its input. A module, or an op of a built dump, has them as its parameters."""
    weights = (leaf for call in calls for leaf in call.tensors("parameters") or call.tensors(*INPUTS)[1:])
    return math.hypot(*(leaf.norm for leaf in weights if (len(leaf.shape) > 1) == is_matrix))
