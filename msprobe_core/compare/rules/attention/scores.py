"""The scores are scaled, capped or normalised in another way."""

import math

from msprobe_core.compare.attention.form import Attention
from msprobe_core.compare.rules.attention.case import AttentionCase, AttentionFault


def attention_scale(case: AttentionCase) -> list[AttentionFault]:
    ours, theirs = case.ours, case.theirs
    if math.isclose(ours.scale, theirs.scale, rel_tol=max(2 * case.roundoff, 1e-5)):
        return []
    sizes = [own.queries.rms * own.keys.rms / own.earlier_scale for own in (ours, theirs)]
    if min(*sizes, ours.scale, theirs.scale) > 0:
        ratio = math.log(ours.scale / theirs.scale)
        if abs(ratio + math.log(sizes[0] / sizes[1])) < min(abs(ratio) / 2, case.tolerance):
            return []  # one run has the scale in its weights
    message = f"the scale of the attention scores is {ours.scale:.4g} here and {theirs.scale:.4g} in the golden run"
    calls = (own.scaling or own.product for own in (ours, theirs))
    return [AttentionFault(message, next(calls), next(calls), {"scale": [ours.scale, theirs.scale]})]


def attention_cap(case: AttentionCase) -> list[AttentionFault]:
    ours, theirs = case.ours, case.theirs
    if math.isclose(ours.cap or math.inf, theirs.cap or math.inf, rel_tol=case.tolerance):
        return []
    message = f"the attention scores have {_cap(ours)} here and {_cap(theirs)} in the golden run"
    calls = (own.capping or own.calls[-1] for own in (ours, theirs))
    return [AttentionFault(message, next(calls), next(calls), {"cap": [ours.cap, theirs.cap]})]


def attention_axis(case: AttentionCase) -> list[AttentionFault]:
    ours, theirs = ("keys" if own.is_over_keys else "queries" for own in (case.ours, case.theirs))
    if ours == theirs:
        return []
    message = f"the attention's softmax is over the {ours} here, and over the {theirs} in the golden run"
    return [AttentionFault(message, case.ours.calls[-1], case.theirs.calls[-1])]


def _cap(attention: Attention) -> str:
    return "no soft cap" if attention.cap is None else f"a soft cap of {attention.cap:.4g}"
