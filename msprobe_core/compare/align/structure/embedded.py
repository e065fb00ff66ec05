"""The row that a model made of each token. Equal tokens have equal rows, so the rows stand for the ids."""

import math
from collections.abc import Iterator

import numpy as np

from msprobe_core.compare.align.structure.batches import Batch
from msprobe_core.compare.align.structure.outline import ModuleCall
from msprobe_core.compare.align.structure.pieces import Piece, are_copies
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.row_sketch import RowSketch

_MOST_TRIED = 8  # tensors; an embedding is among the first that a model computes


def embedded_rows(batch: Batch, numbers: Array) -> Array | None:
    """Five features for each of the ids, which `numbers` stands for. No factor on the embedding changes them."""
    passes = [forward_pass for forward_pass in batch.passes if forward_pass.stage == 0]
    by_rank = {forward_pass.rank: _tensors_in_order(forward_pass.calls, forward_pass.data) for forward_pass in passes}
    for _, pieces in zip(range(_MOST_TRIED), zip(*by_rank.values())):
        for sketch in _arrangements(list(pieces), numbers.shape):
            features = sketch.features.reshape(numbers.size, -1) / np.where(sketch.norms, sketch.norms, 1).reshape(
                -1, 1
            )
            if _tell_tokens_apart(features, numbers.ravel()):
                return np.asarray(features)
    return None


def _tensors_in_order(calls: list[ModuleCall], ids: Piece) -> Iterator[Piece]:
    """The activations, less those of modules that are given no more than positions, token types or one shard's ids."""
    for call in calls:
        inputs = list(call.inputs.values())
        if not any(piece is ids for piece in inputs):
            yield from (piece for piece in inputs if piece.is_float and piece.row_axes > 0)
        yield from _tensors_in_order(call.children, ids)
        integers = [piece for piece in inputs if not piece.is_float]
        takes_ids = any(_statistics(piece) == _statistics(ids) for piece in integers)
        if takes_ids or (inputs and not integers and call.weights):
            yield from (piece for piece in call.outputs if piece.is_float and piece.row_axes > 0)


def _statistics(piece: Piece) -> tuple[object, ...]:
    return piece.size, piece.tensor.max, piece.tensor.min, piece.tensor.mean


def _arrangements(pieces: list[Piece], grid: tuple[int, ...]) -> Iterator[RowSketch]:
    """The ways in which the pieces of the ranks give a row for each id, in the order of the ids."""
    first = pieces[0]
    if any(piece.shape != first.shape for piece in pieces) or first.row_axes != len(first.shape) - 1:
        return
    leading, count = first.shape[:-1], math.prod(grid)
    if math.prod(leading) not in (count, count / len(pieces)):
        return
    sketches = [piece.rows(range(len(leading))).reshape(*leading) for piece in pieces]
    if math.prod(leading) == count:
        wholes = [_joined(sketches, first.roundoff)]
    else:  # sequence parallelism
        wholes = [RowSketch.concatenate(sketches, axis) for axis in reversed(range(len(leading)))]
    for whole in wholes:
        if whole.shape == grid or len(whole.shape) != 2 or len(grid) != 2:
            yield whole
        if len(grid) == 2 and whole.shape == grid[::-1]:
            yield whole.transpose(1, 0)


def _joined(sketches: list[RowSketch], roundoff: float) -> RowSketch:
    """Of copies, of shards of the vocabulary, each of which has zeros for the others' tokens, or of column shards."""
    if all(are_copies(sketches[0], other, roundoff) for other in sketches[1:]):
        return sketches[0]
    norms = np.stack([sketch.norms for sketch in sketches])
    if (np.count_nonzero(norms, axis=0) > 1).any():
        return RowSketch.side_by_side(sketches)
    total = sum(sketches[1:], sketches[0])
    return RowSketch(total.width, norms.max(axis=0), total.sums, total.waves)


def _tell_tokens_apart(features: Array, numbers: Array) -> bool:
    """Whether no two tokens share a row. Rows that positions were added to pass, and rows in a wrong order do not."""
    rows = np.unique(features, axis=0, return_inverse=True)[1].ravel()
    return len(np.unique(np.stack([rows, numbers]), axis=1).T) == rows.max() + 1
