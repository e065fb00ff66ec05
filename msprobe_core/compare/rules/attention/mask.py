"""A query attends to other positions."""

import math

import numpy as np

from msprobe_core.compare.attention.dataflow import makers
from msprobe_core.compare.attention.form import Attention, Band, Term
from msprobe_core.compare.attention.offsets import HIDDEN, band_of, biases, hidden_share, idle_mask
from msprobe_core.compare.rules.attention.case import AttentionCase, AttentionFault
from msprobe_core.dump.records import Call
from msprobe_core.numerics.dtypes import Array


def attention_mask(case: AttentionCase) -> list[AttentionFault]:
    ours, theirs = case.ours, case.theirs
    if (term := idle_mask(ours)) and not idle_mask(theirs):
        message = f"the attention mask sets a score to {term.factor:g}, which does not hide its position"
        if term.kind == "added":
            message = "an attention mask of 0 and 1 is added to the scores, which hides no position"
        return [AttentionFault(message, term.leaf.call, _masking(theirs))]
    message = _by_positions(*case.offsets) if case.offsets else _by_counts(ours, theirs)
    if not message:
        return []
    made = makers(ours.side, [term.leaf for term in _masks(ours)])
    return [AttentionFault(f"the attention mask differs: {message}", _masking(ours), _masking(theirs), makers=made)]


def _by_positions(ours: Array, theirs: Array) -> str:
    ours, theirs = np.broadcast_arrays(ours, theirs)
    hidden = np.isinf(ours), np.isinf(theirs)
    # A query that sees nothing is padding, and a position whose weight vanishes in both runs is hidden in both.
    has_weight = [own > own.max(-1, keepdims=True) + HIDDEN / 2 for own in (ours, theirs)]
    is_padding = hidden[0].all(-1, keepdims=True) | hidden[1].all(-1, keepdims=True)
    only_here, only_there = has_weight[0] & hidden[1] & ~is_padding, has_weight[1] & hidden[0] & ~is_padding
    if (hidden[0] != hidden[1]).all():
        return "it is inverted, and hides just the positions that the golden run attends to"
    if not (only_here.any() or only_there.any()):
        return ""
    bands = [band_of(own[0, 0]) if (own == own[0, 0]).all() else None for own in hidden]
    if bands[0] and bands[1]:
        return f"a query attends to {_reach(bands[0])} here, and to {_reach(bands[1])} in the golden run"
    parts = []
    for extra, other, where in ((only_here, hidden[1], "here"), (only_there, hidden[0], "in the golden run")):
        if extra.any():
            parts.append(f"only {where}, {_extra_positions(extra, other)}")
    return "; ".join(parts)


def _reach(band: Band) -> str:
    if band == Band():
        return "every position"
    if band == Band(ahead=0):
        return "itself and all before it (causal)"
    if band == Band(0, 0):
        return "itself alone"
    if band == Band(behind=0):
        return "itself and all after it"
    if band.ahead == 0:
        return f"a window of the last {band.behind + 1:g} positions (causal)"
    behind, ahead = (
        "all positions" if reach == math.inf else f"up to {reach:g} position{'' if reach == 1 else 's'}"
        for reach in band
    )
    if band.ahead < 0:
        return f"{behind} before it, but not to itself"
    return f"{behind} before it and {ahead} ahead"


def _extra_positions(extra: Array, hidden_in_other: Array) -> str:
    sequence, _, query, key = np.argwhere(extra)[0]
    example = f"position {query} attends to position {key}" + (f" in sequence {sequence}" if len(extra) > 1 else "")
    if not (extra & ~hidden_in_other.all(-2, keepdims=True)).any():
        return f"keys that the other run hides from every query (padding) are attended to: {example}"
    queries, keys = np.nonzero(extra.any((0, 1)))
    if (keys - queries > extra.shape[-1] - extra.shape[-2]).all():
        return f"later positions are attended to (not causal): {example}"
    return f"{example}, as in {extra.mean():.1%} of all pairs"


def _by_counts(ours: Attention, theirs: Attention) -> str:
    own, golden = hidden_share(ours), hidden_share(theirs)
    if own is None or golden is None or math.isclose(own, golden, abs_tol=1e-6):
        return ""
    return f"it hides {own:.1%} of the scores here and {golden:.1%} in the golden run"


def _masks(attention: Attention) -> list[Term]:
    return [term for term in attention.terms if term.leaf.tensor.masked or term not in biases(attention)]


def _masking(attention: Attention) -> Call:
    return next((term.leaf.call for term in _masks(attention)), attention.calls[-1])
