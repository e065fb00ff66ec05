"""The rotary embedding that turned the projected queries or keys into those that were multiplied."""

from typing import Literal, NamedTuple

import numpy as np

from msprobe_core.compare.attention.dataflow import lineage, makers
from msprobe_core.compare.attention.form import Attention, AttentionOperand
from msprobe_core.compare.attention.heads import Heads, misfit
from msprobe_core.numerics.dtypes import Array

Pairs = Literal["none", "halves", "neighbours"]
_SAMPLE = np.s_[0, :8, :128]  # of the batch, the heads and the positions


class Rotation(NamedTuple):
    pairs: Pairs
    turns: Array
    """By position and pair of features: a complex number of size 1."""

    @property
    def width(self) -> int:
        return 2 * int(self.turns.shape[1])

    def frequencies(self, tolerance: float) -> Array | None:
        """The angle from one position to the next for each pair. None unless it is the same for all positions."""
        steps = self.turns[1:] * self.turns[:-1].conj()
        if not len(steps) or abs(steps - steps.mean(0)).mean() > tolerance:
            return None
        return np.asarray(np.angle(steps.mean(0)))


def rotation_of(heads: Heads, tolerance: float) -> Rotation | None:
    """None if no rotation that all heads share explains the change."""
    if heads.projected is None:
        return None
    before, after = heads.projected[_SAMPLE].astype(np.float64), heads.used[_SAMPLE].astype(np.float64)
    if misfit(before, after) <= tolerance:
        return Rotation("none", np.ones((before.shape[1], 0), complex))
    size = before.shape[-1] // 2 * 2
    fits = [_fit(before, after, "neighbours", size), *(_fit(before, after, "halves", w) for w in range(size, 2, -2))]
    error, best = min(fits, key=lambda fit: fit[0])
    if error > tolerance:
        return None
    # Neighbours that are left alone fit too. They follow a pair that turns far, and slow pairs follow slow ones.
    reach = abs(best.turns - 1).max(0)
    turning = int((reach > tolerance).sum())
    is_cut = best.pairs == "neighbours" and turning > 1 and reach[turning - 1] > 20 * tolerance
    return best._replace(turns=best.turns[:, :turning]) if is_cut and reach[turning:].sum() < tolerance / 10 else best


def pairs_by_ops(attention: Attention, operand: AttentionOperand) -> Pairs | None:
    """For a dump without tensors: how the ops before the product take the features apart. None if they do not tell."""
    side, forms = attention.side, lineage(attention.side, operand.leaf)
    calls = [call for call in makers(side, [operand.leaf]) if call.index >= forms[-1].call.index]
    ops = set(map(side.op, calls))
    if ops.isdisjoint(("neg", "sub", "viewascomplex")) or "mul" not in ops:
        return None
    leaves = [leaf for call in calls for leaf in call.leaves]
    is_strided = any(isinstance(leaf.value, list) and leaf.value[2:] == [2] for leaf in leaves)
    is_folded = any(leaf.shape[-1:] == [2] and len(leaf.shape) > len(operand.view) for leaf in leaves)
    if is_strided or is_folded:
        return "neighbours"
    return "halves" if "cat" in ops else None


def _fit(before: Array, after: Array, pairs: Pairs, width: int) -> tuple[float, Rotation]:
    first, second = np.s_[0:width:2, 1:width:2] if pairs == "neighbours" else np.s_[: width // 2, width // 2 : width]
    start, end = (array[..., first] + 1j * array[..., second] for array in (before, after))
    turns = np.exp(1j * np.angle((end * start.conj()).sum(0)))
    turned = before.copy()
    turned[..., first], turned[..., second] = (start * turns).real, (start * turns).imag
    return misfit(turned, after), Rotation(pairs, turns)
