"""The heads are split, shared or joined in another way."""

import math
from collections.abc import Sequence
from itertools import pairwise, permutations

import numpy as np

from msprobe_core.compare.attention.dataflow import lineage
from msprobe_core.compare.attention.form import Attention
from msprobe_core.compare.attention.heads import Order, joining_order, misfit
from msprobe_core.compare.rules.attention.case import AttentionCase, AttentionFault
from msprobe_core.dump.records import Call
from msprobe_core.numerics.dtypes import Array

_MOST_HEADS = 8  # in a message
_COARSE = 2e-3  # a tolerance that only half precision has
_CHANCE = 0.1  # two sorted samples of n numbers are some 2 / √n apart


def attention_heads(case: AttentionCase) -> list[AttentionFault]:
    ours, theirs = case.ours, case.theirs
    counts, sizes = [own.shape[1] for own in (ours, theirs)], [own.queries.shape[-1] for own in (ours, theirs)]
    if counts[0] != counts[1]:
        message = (
            f"the attention has {counts[0]} heads of {sizes[0]} here and {counts[1]} of {sizes[1]} in the golden run"
        )
        is_same_width = counts[0] * sizes[0] == counts[1] * sizes[1]
        return [_fault(case, message, "queries", 0)] if is_same_width else []
    return [*(_splitting(case) or _swapping(case) or _reordering(case)), *_sharing(case), *_joining(case)]


def _splitting(case: AttentionCase) -> list[AttentionFault]:
    names = [name for name, (own, golden) in case.heads.items() if _differ(own.order, golden.order)]
    if not names:
        return []
    own, golden = case.heads[names[0]]
    return [_fault(case, f"the {_listed(names)} are split into heads {_orders(own.order, golden.order)}", names[0], 0)]


def _swapping(case: AttentionCase) -> list[AttentionFault]:
    for name, other in permutations(case.heads, 2):
        own, golden, golden_other = case.heads[name][0], case.heads[name][1], case.heads[other][1]
        if own.projected is None or golden.projected is None or golden_other.projected is None:
            continue
        if misfit(own.projected, golden_other.projected) <= case.tolerance < misfit(own.projected, golden.projected):
            return [
                _fault(case, f"the attention takes as its {name} what the golden run takes as its {other}", name, -1)
            ]
    return []


def _reordering(case: AttentionCase) -> list[AttentionFault]:
    """Only the values tell: the features of the queries and the keys may be in any order that they share."""
    if len(case.heads) < len(case.ours.operands):
        return []
    own, golden = (heads.used for heads in case.heads["values"])
    if misfit(own, golden) <= case.tolerance:
        return []
    if _are_same_numbers([own], [golden], case.tolerance):
        message = (
            "the attention's values are the golden numbers in other places: they are split into heads in another way"
        )
        return [_fault(case, message, "values", 0)]
    ours, theirs = ([both[side].projected for both in case.heads.values()] for side in (0, 1))
    if not _are_same_numbers(ours, theirs, case.tolerance):
        return []
    message = (
        "the queries, keys and values together are the golden numbers, shared out in another way: the fused projection"
        " is read in another layout (in three blocks, or head by head)"
    )
    return [_fault(case, message, "values", 0)]


def _are_same_numbers(ours: Sequence[Array | None], theirs: Sequence[Array | None], tolerance: float) -> bool:
    """In half precision any two large samples of one distribution are as near, so nothing is told."""
    known = [[array.ravel() for array in arrays if array is not None] for arrays in (ours, theirs)]
    if len(known[0]) + len(known[1]) < len(ours) + len(theirs):
        return False
    own, golden = (np.sort(np.concatenate(arrays)) for arrays in known)
    return tolerance < _COARSE and misfit(own, golden) <= min(tolerance, _CHANCE / math.sqrt(own.size))


def _sharing(case: AttentionCase) -> list[AttentionFault]:
    """Distinct heads are numbered as they first appear."""
    names = [name for name, (own, golden) in case.heads.items() if own.shared != golden.shared]
    if not names or case.heads[names[0]][0].used.shape != case.heads[names[0]][1].used.shape:
        return []
    own, golden = (
        ", ".join(map(str, heads.shared[:_MOST_HEADS])) + (", ..." if len(heads.shared) > _MOST_HEADS else "")
        for heads in case.heads[names[0]]
    )
    message = f"the query heads share the {_listed(names)} of heads {own} here, and {golden} in the golden run"
    return [_fault(case, message, names[0], -1)]


def _joining(case: AttentionCase) -> list[AttentionFault]:
    ours, theirs = case.ours, case.theirs
    own, golden = joining_order(ours), joining_order(theirs)
    if not (_differ(own, golden) and ours.joined and theirs.joined):
        return []
    return [
        AttentionFault(f"the attention's heads are joined {_orders(own, golden)}", ours.joined.call, theirs.joined.call)
    ]


def _differ(own: Order | None, golden: Order | None) -> bool:
    """One model may have the batch first and the other the positions."""
    if own is None or golden is None:
        return False
    return own != golden and not (own[2:] == golden[2:] and {*own[:2], *golden[:2]} == {"batch", "position"})


def _orders(own: Order | None, golden: Order | None) -> str:
    return f"in the order ({', '.join(own or ())}) here, and ({', '.join(golden or ())}) in the golden run"


def _listed(names: list[str]) -> str:
    return " and ".join(", ".join(names).rsplit(", ", 1))


def _fault(case: AttentionCase, message: str, name: str, place: int) -> AttentionFault:
    return AttentionFault(message, _reshaping(case.ours, name)[place], _reshaping(case.theirs, name)[place])


def _reshaping(attention: Attention, name: str) -> list[Call]:
    """The attention's own calls that gave an operand more axes or more elements, in order."""
    forms = lineage(attention.side, attention.operands[name].leaf)
    grown = (old.call for new, old in pairwise(forms) if len(new.shape) > len(old.shape) or new.size > old.size)
    return [call for call in grown if attention.is_within(call.module)][::-1] or [attention.product]
