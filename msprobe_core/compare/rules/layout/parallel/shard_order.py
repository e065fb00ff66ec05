"""`shard_order`: the shards hold the right values, on the wrong ranks or gathered in the wrong order."""

import numpy as np

from msprobe_core.compare.align.match.streams import NONE
from msprobe_core.compare.align.merge.shard_order import orders, reorderings
from msprobe_core.compare.rules.layout.blamed import Blamed, LayoutReason
from msprobe_core.numerics.dtypes import Array


def shard_order(blamed: Blamed) -> LayoutReason | None:
    for order, reordered in reorderings(blamed.assembly):
        if blamed.is_right(reordered.sketch):
            is_one_rank = len({piece.rank for piece in blamed.assembly.pieces}) == 1
            holders = "the batches have those of batches" if is_one_rank else "the ranks hold shards"
            message = f"the pieces of {blamed.label} are right but out of order: {holders} {_listed(order)}"
            return LayoutReason("shard_order", message, {"order": list(order)})
    for order in orders(blamed.layout.tensor_parallel):
        if (rows := _gathered(blamed, order)) is not None and blamed.is_explained_by(blamed.expected[rows]):
            message = f"{blamed.label} has the ranks' slices of the sequence in the order {_listed(order)}"
            return LayoutReason("shard_order", message, {"order": list(order)})
    return None


def _listed(order: tuple[int, ...]) -> str:
    return ", ".join(map(str, order))


def _gathered(blamed: Blamed, order: tuple[int, ...]) -> Array | None:
    """The row that lands in each row if each sequence's slices are gathered in this order."""
    tokens = blamed.merged.pair.tokens
    if tokens is None or len(tokens) < blamed.merger.tokens.count:
        return None
    rows = np.arange(len(tokens))
    for grid in blamed.arrangement.grids.values():
        if grid.shape[1] % len(order) or (grid == NONE).any():
            return None
        rows[grid] = grid.reshape(len(grid), len(order), -1)[:, list(order)].reshape(grid.shape)
    return rows
