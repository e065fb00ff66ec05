"""Compare the rates of the dropouts that were switched off in both runs.

One run may drop in a layer of its own what the other drops in the module around it, or inside a fused op. So a rate
that only one of two paired modules has is looked for again in the modules around them.
"""

from collections import Counter
from typing import NamedTuple

from msprobe_core.compare.pair.pairing import Pairing
from msprobe_core.compare.pair.run import Side
from msprobe_core.dump.records import Call
from msprobe_core.ops.traits import Trait

_DIGITS = 6  # one framework may hold a rate in float32, or as the share that is kept


class RateMismatch(NamedTuple):
    call: Call
    """A paired call of the target run."""
    ours: list[float]
    theirs: list[float]
    """The rates that are left over in each run."""


class _Rate(NamedTuple):
    value: float | None
    """None stands for those of compiled code, which are unknown."""
    call: Call | None
    """The target's innermost paired call around it."""


def rate_mismatches(pairing: Pairing) -> list[RateMismatch]:
    outer = [side.dump.header.removed_dropout for side in pairing.sides]
    if None in outer:
        return []
    ours, theirs = (
        _by_paired_call(pairing.target, {call: call for call in pairing.partner}),
        _by_paired_call(pairing.golden, pairing.reverse),
    )
    for rates, values in zip((ours, theirs), outer):
        rates.setdefault(None, []).extend(_rate(value, None) for value in values or ())
    found = []
    for call in pairing.target.calls:
        if call not in ours and call not in theirs:
            continue
        own, other = _left_over(ours.pop(call, []), theirs.pop(call, []))
        is_dropout_layer = all(
            Trait.RANDOM in side.traits(layer) for side, layer in zip(pairing.sides, (call, pairing.partner[call]))
        )
        if _are_known(own + other) and ((own and other) or ((own or other) and is_dropout_layer)):
            found.append(_mismatch(call, own, other))
        else:
            around = next((outer_call for outer_call in call.ancestors() if outer_call in pairing.partner), None)
            ours.setdefault(around, []).extend(own)
            theirs.setdefault(around, []).extend(other)
    own, other = _left_over(ours[None], theirs[None])
    return found + _unmatched(pairing, own if _are_known(other) else [], other if _are_known(own) else [])


def _by_paired_call(side: Side, in_target: dict[Call, Call]) -> dict[Call | None, list[_Rate]]:
    """The rates of one run, under the target's call that is paired with the innermost call around each."""
    rates: dict[Call | None, list[_Rate]] = {}
    for call in side.calls:
        if call.form.removed_dropout:
            paired = next((in_target[around] for around in (call, *call.ancestors()) if around in in_target), None)
            # A pass that only one run makes, such as one to warm up, has no rates to be compared with.
            if paired is not None or call.kind == "api":
                rates.setdefault(paired, []).extend(_rate(value, paired) for value in call.form.removed_dropout)
    return rates


def _rate(value: float | None, call: Call | None) -> _Rate:
    return _Rate(None if value is None else round(value, _DIGITS), call)


def _left_over(ours: list[_Rate], theirs: list[_Rate]) -> tuple[list[_Rate], list[_Rate]]:
    return _without(ours, theirs), _without(theirs, ours)


def _without(rates: list[_Rate], others: list[_Rate]) -> list[_Rate]:
    available: Counter[float | None] = Counter(other.value for other in others if other.value is not None)
    left = []
    for rate in rates:
        if available[rate.value] > 0:
            available[rate.value] -= 1
        else:
            left.append(rate)
    return left


def _are_known(rates: list[_Rate]) -> bool:
    return all(rate.value is not None for rate in rates)


def _unmatched(pairing: Pairing, ours: list[_Rate], theirs: list[_Rate]) -> list[RateMismatch]:
    """The rates that the other run has nowhere. Those outside every module are laid to the first paired call."""
    paired = (call for call in pairing.target.children.get(None, ()) if call in pairing.partner and call.leaves)
    first = next(paired, None)
    by_call: dict[Call, tuple[list[_Rate], list[_Rate]]] = {}
    for which, rates in enumerate((ours, theirs)):
        for rate in rates:
            call = rate.call or first
            if rate.value is not None and call is not None:
                by_call.setdefault(call, ([], []))[which].append(rate)
    return [_mismatch(call, *rates) for call, rates in by_call.items()]


def _mismatch(call: Call, ours: list[_Rate], theirs: list[_Rate]) -> RateMismatch:
    return RateMismatch(call, *([rate.value for rate in rates if rate.value is not None] for rates in (ours, theirs)))
