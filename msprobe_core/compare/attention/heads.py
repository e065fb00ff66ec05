"""How the queries, keys and values came from their projections, read from the tensors themselves."""

from itertools import permutations
from typing import NamedTuple

import numpy as np

from msprobe_core.compare.attention.dataflow import lineage
from msprobe_core.compare.attention.form import Attention, AttentionOperand
from msprobe_core.numerics.dtypes import Array

AXES = ("batch", "head", "position", "feature")
Order = tuple[str, ...]


class Heads(NamedTuple):
    shared: list[int]
    """For each query head, which of the distinct heads it reads."""
    used: Array
    """The distinct heads as the product takes them, by `AXES`."""
    projected: Array | None
    """The same before any rotation or scale."""
    order: Order | None
    """How the projection's output was read. None unless that is a tensor with all heads side by side."""


def heads_of(attention: Attention, operand: AttentionOperand, tolerance: float) -> Heads | None:
    """None if the dump lacks the tensor."""
    whole = attention.array(operand)
    if whole is None:
        return None
    numbers: dict[bytes, int] = {}
    shared = [numbers.setdefault(whole[:, head].tobytes(), len(numbers)) for head in range(whole.shape[1])]
    used = whole[:, [shared.index(head) for head in range(len(numbers))]]
    sizes = np.linalg.norm(used, axis=-1)  # which a rotation keeps
    for leaf in reversed(lineage(attention.side, operand.leaf)):
        source = attention.side.dump.values(leaf) if leaf.size == used.size else None
        if source is None:
            continue
        views = _readings(source.astype(np.float32), used.shape)
        errors = {order: misfit(np.linalg.norm(view, axis=-1), sizes) for order, view in views.items()}
        best = min(errors, key=errors.__getitem__)
        if errors[best] <= tolerance:
            is_flat = leaf.shape[-1] == used.shape[1] * used.shape[3]
            return Heads(shared, used, views[best], best if is_flat else None)
    return Heads(shared, used, None, None)


def joining_order(attention: Attention) -> Order | None:
    """The order of the axes of the result where its heads are side by side again."""
    result = attention.array(attention.result)
    joined = attention.side.dump.values(attention.joined) if attention.joined else None
    if result is None or joined is None or joined.shape[-1] != result.shape[1] * result.shape[3]:
        return None
    views = _readings(joined.astype(np.float32), result.shape)
    return next((order for order, view in views.items() if np.array_equal(view, result.astype(joined.dtype))), None)


def misfit(ours: Array, theirs: Array) -> float:
    """The relative distance of two arrays but for a positive factor."""
    norms = np.linalg.norm(ours), np.linalg.norm(theirs)
    if ours.shape != theirs.shape or not all(0 < norm < np.inf for norm in norms):
        return 2.0
    return float(np.linalg.norm(ours / norms[0] - theirs / norms[1]))


def _readings(flat: Array, shape: tuple[int, ...]) -> dict[Order, Array]:
    """The elements as an array of this shape, for each order in which they may hold its axes of more than one."""
    views = {}
    for axes in permutations(range(len(AXES))):
        order = tuple(AXES[axis] for axis in axes if shape[axis] > 1)
        views[order] = flat.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes))
    return views
