"""`temperature`, `filter`, `label_shift` and `log_probs`: the runs make other probabilities of the same logits."""

import math
from collections.abc import Iterator

import numpy as np

from msprobe_core.compare.align.choices.log_probs import LogProbs
from msprobe_core.compare.rules.layout.blamed import LayoutReason
from msprobe_core.numerics.dtypes import Array

_SAME_TEMPERATURE = 1e-2  # one that is kept in bfloat16 is off by less than half of this
_RUNS = "this run", "the golden run"


def other_probabilities(found: LogProbs, logits_agree: bool) -> tuple[LayoutReason, int] | None:
    """The reason, and the first token that shows it."""
    result = found.result
    is_beyond = logits_agree and result is not None and result.error > result.bound
    for reason, tokens in (*_temperature(found), *_filter(found, is_beyond), *_label_shift(found)):
        return reason, _first(found, tokens)
    if result is None or not is_beyond:
        return None
    message = (
        "the logits agree, but the log-probabilities do not: check that the labels are shifted by one token, and for a"
        " penalty or a temperature on one side"
    )
    return LayoutReason("log_probs", message), _first(found, found.compared[abs(found.differences) > result.bound])


def _temperature(found: LogProbs) -> Iterator[tuple[LayoutReason, Array]]:
    ours, theirs = (side.scale[found.common] for side in found.sides)
    tokens = found.common[abs(ours - theirs) > _SAME_TEMPERATURE * abs(theirs)]
    if not len(tokens):
        return
    temperatures = [1 / float(side.scale[tokens[0]] or math.nan) for side in found.sides]
    message = f"the temperature is {temperatures[0]:.4g} here and {temperatures[1]:.4g} in the golden run"
    for name, own, other in zip(_RUNS, temperatures, temperatures[::-1]):
        if own == 1:
            message = f"{name} does not divide its logits by the temperature of {other:.4g} before the softmax"
        elif math.isclose(own, other**2, rel_tol=_SAME_TEMPERATURE * abs(1 - other)):
            message = f"{name} applies the temperature of {other:.4g} twice"
    yield LayoutReason("temperature", message, {"temperatures": temperatures}), tokens


def _filter(found: LogProbs, is_beyond: bool) -> Iterator[tuple[LayoutReason, Array]]:
    """A few tokens that are ruled out, as the end of the text may be at first, count only by their effect."""
    removed = [side.removed[found.common] for side in found.sides]
    for name, own, other in zip(_RUNS, removed, removed[::-1]):
        is_filtered = (own > (0 if is_beyond else 0.5)) & (other == 0)
        if is_filtered.any():
            kept = (1 - own[is_filtered].mean()) * found.logits.target.width
            message = (
                f"only {name} filters its logits, as top-k and top-p do: it keeps about {kept:,.0f} of"
                f" {found.logits.target.width:,} tokens, and shares all probability between those"
            )
            yield LayoutReason("filter", message, {"kept": kept}), found.common[is_filtered]


def _label_shift(found: LogProbs) -> Iterator[tuple[LayoutReason, Array]]:
    """A run that decodes chooses the next token, whatever its labels show."""
    arrangements = found.tokens.target, found.tokens.golden
    shifts = [np.where(own.steps, 1, side.shift[found.common]) for side, own in zip(found.sides, arrangements)]
    for name, own, other in zip(_RUNS, shifts, shifts[::-1]):
        is_shifted = (other == 1) & (abs(own - 1) > 0)
        if is_shifted.any():
            shift = int(own[is_shifted][0])
            message = f"{name} scores the logits at position p with the token at p{shift:+d}, and not at p+1"
            yield LayoutReason("label_shift", message.replace("p+0", "p"), {"shift": shift}), found.common[is_shifted]


def _first(found: LogProbs, tokens: Array) -> int:
    return int(tokens[found.tokens.position[tokens].argmin()])
