"""The queries or the keys get another rotary embedding."""

import numpy as np

from msprobe_core.compare.attention.dataflow import lineage, makers
from msprobe_core.compare.attention.form import Attention
from msprobe_core.compare.attention.heads import Heads, misfit
from msprobe_core.compare.attention.rotation import Pairs, Rotation, pairs_by_ops, rotation_of
from msprobe_core.compare.pair.estimate import estimate
from msprobe_core.compare.rules.attention.case import AttentionCase, AttentionFault
from msprobe_core.dump.records import Call
from msprobe_core.numerics.dtypes import Array

_PAIRS = {"neighbours": "neighbouring features", "halves": "the two halves of a head"}


def attention_rotation(case: AttentionCase) -> list[AttentionFault]:
    if not case.heads:
        return _by_ops(case)
    rotations, found = {}, {}
    for name in ("queries", "keys"):
        own, golden = (rotation_of(heads, case.tolerance) for heads in case.heads[name])
        if own is None or golden is None:
            continue
        rotations[name] = own, golden
        if "none" in (own.pairs, golden.pairs):
            continue
        if own.pairs != golden.pairs and not _is_reordered(*case.heads[name], case.tolerance):
            found[_other_pairs(own.pairs, golden.pairs)] = name, False
        if message := _other_angles(own, golden, case.tolerance):
            found[message] = name, True
    for side, where in enumerate(("here", "in the golden run")):
        names = [name for name, both in rotations.items() if both[side].pairs != "none" == both[1 - side].pairs]
        if names:
            found[f"the {' and '.join(names)} get a rotary embedding only {where}"] = names[0], False
    if not found and len(rotations) == 2 and _is_shifted(rotations["queries"], rotations["keys"], case.tolerance):
        found["the rotary embedding puts the queries at other distances from the keys than the golden one"] = (
            "keys",
            True,
        )
    return [_fault(case, message, name, is_of_tables) for message, (name, is_of_tables) in found.items()]


def _by_ops(case: AttentionCase) -> list[AttentionFault]:
    """Only where the same numbers go in: weights that were reordered make up for the other pairs."""
    sides = case.ours, case.theirs
    own, golden = (pairs_by_ops(side, side.queries) for side in sides)
    if own is None or golden is None or own == golden:
        return []
    ours, theirs = ([leaf for leaf in lineage(side.side, side.queries.leaf) if leaf.fingerprint] for side in sides)
    size = case.ours.queries.leaf.size
    pairs = ((leaf, other) for leaf in ours for other in theirs if leaf.size == size and leaf.shape == other.shape)
    if not any(estimate(*pair).error <= case.tolerance for pair in pairs):
        return []
    return [_fault(case, _other_pairs(own, golden), "queries", False)]


def _other_pairs(own: Pairs, golden: Pairs) -> str:
    return f"the rotary embedding pairs {_PAIRS[own]} here, and {_PAIRS[golden]} in the golden run"


def _is_reordered(own: Heads, golden: Heads, tolerance: float) -> bool:
    """Whether one projection gives the other's features in the order that its own pairs need."""
    if own.projected is None or golden.projected is None or misfit(own.projected, golden.projected) <= tolerance:
        return False
    return misfit(np.sort(own.projected), np.sort(golden.projected)) <= tolerance


def _other_angles(own: Rotation, golden: Rotation, tolerance: float) -> str:
    if own.width != golden.width:
        return f"the rotary embedding rotates {own.width} features of a head here and {golden.width} in the golden run"
    ours, theirs = own.frequencies(tolerance), golden.frequencies(tolerance)
    if ours is None or theirs is None:
        return ""
    least = tolerance / (len(own.turns) - 1)
    is_other = abs(ours - theirs) > least
    if not is_other.any():
        return ""
    if (abs(ours + theirs) <= least).all():
        return "the rotary embedding rotates in the opposite direction to the golden one"
    if misfit(ours, theirs) <= tolerance:
        return f"the rotary embedding's angles are {ours[0] / theirs[0]:.3g} times the golden ones"
    bases = _base(ours, least), _base(theirs, least)
    if bases[0] and bases[1] and bases[0] != bases[1]:
        return f"the rotary base is {bases[0]:.0f} here and {bases[1]:.0f} in the golden run"
    pair = int(is_other.argmax())
    return (
        f"the rotary embedding rotates pair {pair} of the features by {ours[pair]:.3g} for each position here, and by"
        f" {theirs[pair]:.3g} in the golden run"
    )


def _base(frequencies: Array, least: float) -> float | None:
    """The roundest number that gives these frequencies, if they fall by a constant ratio."""
    if len(frequencies) < 2 or abs(frequencies[1]) <= least:
        return None
    exponents = -np.arange(len(frequencies)) / len(frequencies)
    shares = np.maximum(frequencies / frequencies[0], 1e-30)
    weighted = exponents * shares**2  # the logarithm of a small angle is uncertain
    base = np.exp((weighted * np.log(shares)).sum() / (weighted * exponents).sum())
    for rounded in (float(f"{base:.{digits}g}") for digits in (1, 2, 3, 4)):
        if abs(rounded**exponents - shares).max() <= least:
            return rounded
    return None


def _is_shifted(queries: tuple[Rotation, Rotation], keys: tuple[Rotation, Rotation], tolerance: float) -> bool:
    """A shift of all positions changes no score, so the angles are counted from the first key's."""
    if len({rotation.width for rotation in (*queries, *keys)}) > 1:
        return False
    own, golden = (np.vstack([q.turns, k.turns]) * k.turns[0].conj() for q, k in zip(queries, keys))
    return bool(own.size and abs(own - golden).mean() > 2 * tolerance)


def _fault(case: AttentionCase, message: str, name: str, is_of_tables: bool) -> AttentionFault:
    made = makers(case.ours.side, [case.ours.operands[name].leaf]) if is_of_tables else []
    return AttentionFault(message, _turning(case.ours, name), _turning(case.theirs, name), makers=made)


def _turning(attention: Attention, name: str) -> Call:
    side = attention.side
    calls = (leaf.call for leaf in lineage(side, attention.operands[name].leaf))
    return next((call for call in calls if side.op(call) in ("add", "sub")), attention.product)
