"""Another bias is added to the scores."""

import numpy as np

from msprobe_core.compare.attention.dataflow import makers
from msprobe_core.compare.attention.heads import misfit
from msprobe_core.compare.attention.offsets import biases
from msprobe_core.compare.rules.attention.case import AttentionCase, AttentionFault
from msprobe_core.numerics.dtypes import Array


def attention_bias(case: AttentionCase) -> list[AttentionFault]:
    sides = case.ours, case.theirs
    ours, theirs = map(biases, sides)
    if not (ours or theirs):
        return []
    is_stored = all(own.side.dump.values(term.leaf) is not None for own in sides for term in biases(own))
    message = ""
    if is_stored and case.offsets:
        message = _by_values(*case.offsets, case.tolerance)
    elif not (ours and theirs) and (ours or theirs)[0].leaf.statistics[0]:  # at most 0 may be a mild mask
        message = _one_sided(bool(ours))
    if not message:
        return []
    made = makers(case.ours.side, [term.leaf for term in ours])
    calls = (terms[0].leaf.call if terms else own.calls[-1] for own, terms in zip(sides, (ours, theirs)))
    return [AttentionFault(message, next(calls), next(calls), makers=made)]


def _one_sided(is_ours: bool) -> str:
    return f"a bias is added to the attention scores only {'here' if is_ours else 'in the golden run'}"


def _by_values(ours: Array, theirs: Array, tolerance: float) -> str:
    ours, theirs = np.broadcast_arrays(ours, theirs)
    own, golden = _centred(ours, theirs)
    sizes = float(abs(own).max()), float(abs(golden).max())
    if abs(own - golden).max() <= tolerance * max(*sizes, 1.0):
        return ""
    if min(sizes) <= tolerance * max(sizes):
        return _one_sided(sizes[0] > sizes[1])
    if min(misfit(own, golden), misfit(-own, golden)) <= tolerance:
        return (
            f"the bias of the attention scores is {(own * golden).sum() / (golden**2).sum():.4g} times the golden one"
        )
    if ours.shape[-1] == ours.shape[-2] and misfit(*_centred(ours.swapaxes(-1, -2), theirs)) <= tolerance:
        return "the bias of the attention scores is the transpose of the golden one: queries and keys are swapped in it"
    return f"the bias of the attention scores differs from the golden one by up to {abs(own - golden).max():.1e}"


def _centred(ours: Array, theirs: Array) -> tuple[Array, Array]:
    """At the positions that both runs attend to, and without each row's mean, which a softmax ignores."""
    is_seen = np.isfinite(ours) & np.isfinite(theirs)
    count = np.maximum(is_seen.sum(-1, keepdims=True), 1)
    own, golden = (np.where(is_seen, array, 0.0) for array in (ours, theirs))
    own, golden = (np.where(is_seen, array - array.sum(-1, keepdims=True) / count, 0.0) for array in (own, golden))
    return own, golden
