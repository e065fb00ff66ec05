"""What each batch was given: its tokens or samples, which of them are padding, and their positions."""

from dataclasses import dataclass

import numpy as np

from msprobe_core.compare.align.structure.batches import Batch
from msprobe_core.compare.align.structure.outline import is_output
from msprobe_core.compare.align.structure.pieces import Piece
from msprobe_core.compare.align.structure.run import Module, Run
from msprobe_core.errors import CannotAlign
from msprobe_core.numerics.dtypes import Array


@dataclass(eq=False)
class Tokens:
    """Each array has a row for each row of the batch, and a column for each token. A sample is a row of one token."""

    batch: Batch
    content: Array
    """Token ids or their numbers; or, on a third axis, the features of the sketch of each sample or embedded token."""
    real: Array
    """False where a mask marks padding."""
    positions: Array | None = None
    is_numbered: bool = False
    """Whether the ids are numbered by first appearance, afresh in each batch."""
    is_transposed: bool = False

    @property
    def are_ids(self) -> bool:
        return self.content.ndim == 2

    @property
    def data(self) -> Piece:
        return self.batch.passes[0].data

    @property
    def as_recorded(self) -> Array:
        """The ids in the shape of the model's input."""
        return (self.content.T if self.is_transposed else self.content).reshape(self.data.shape)

    def arranged(self, recorded: Array) -> Array:
        """The reverse of `as_recorded`."""
        return recorded.T if self.is_transposed else recorded.reshape(self.content.shape)


def read_tokens(run: Run, sequence_first: bool) -> tuple[list[Tokens], Module | None]:
    """The tokens of each batch, and the module that takes their positions."""
    found = [_tokens(batch, sequence_first) for batch in run.batches]
    takers = [
        (module, pieces)
        for module in run.walk()
        for place, pieces in module.tensors.items()
        if not is_output(place) and (not module.children or "position" in place) and "cache" not in place
    ]
    for module, pieces in sorted(takers, key=lambda taker: bool(taker[0].children)):
        grids = [_grid(pieces[tokens.batch][0], tokens) if tokens.batch in pieces else None for tokens in found]
        if any(grid is not None and _counts_up(grid, tokens) for grid, tokens in zip(grids, found)):
            for tokens, grid in zip(found, grids):
                tokens.positions = grid
            return found, module
    return found, None


def _tokens(batch: Batch, sequence_first: bool) -> Tokens:
    data = batch.passes[0].data
    if data.is_float:
        axes = range(min(data.row_axes, 2 if len(data.shape) == 3 else 1))
        grid = (*data.shape[: len(axes)], 1, 1)[:2]
        features = data.rows(axes).features.reshape(*grid, -1)
        features = features.swapaxes(0, 1) if sequence_first else features
        return Tokens(batch, features, np.ones(features.shape[:2], bool))
    if (values := data.numbers() if data.is_numbered else data.values()) is None:
        raise CannotAlign(
            f"{data.files.folder} lacks the token ids of {data.record}, as an older dump without row sketches does, or"
            " one of a very large batch: record it again"
        )
    ids = np.atleast_2d(values).astype(np.int64)
    is_transposed = sequence_first and len(data.shape) == 2
    ids = ids.T if is_transposed else ids.reshape(len(ids), -1)
    inputs = batch.passes[0].calls[0].inputs
    masks = (_mask(place, piece, ids) for place, piece in inputs.items() if piece is not data)
    real = next((mask for mask in masks if mask is not None), np.ones(ids.shape, bool))
    return Tokens(batch, ids, real, is_numbered=data.is_numbered, is_transposed=is_transposed)


def _mask(place: str, piece: Piece, ids: Array) -> Array | None:
    """A mask of labels or of token types looks alike, so one without the usual name must cover a single id."""
    if piece.is_float or len(piece.shape) != 2 or piece.shape[0] != len(ids) or piece.shape[1] < ids.shape[1]:
        return None
    if (values := piece.values()) is None:
        return None
    marked = values[:, -ids.shape[1] :] != 0  # with a cache, it also covers the tokens before
    if place.endswith("attention_mask"):
        return marked if marked.any() else None
    ways = (marked, ~marked) if np.isin(values, (0, 1)).all() else ()
    fitting = (real for real in ways if real.any(1).all() and len(np.unique(ids[~real])) == 1)
    return next(fitting, None)


def _grid(piece: Piece, tokens: Tokens) -> Array | None:
    rows, columns = tokens.real.shape
    if piece.is_float or piece.shape not in ((rows, columns), (1, columns), (columns,)):
        return None
    values = piece.values()
    return None if values is None else np.broadcast_to(values.astype(np.int64), (rows, columns))


def _counts_up(grid: Array, tokens: Tokens) -> bool:
    steps = np.diff(grid)[tokens.real[:, 1:] & tokens.real[:, :-1]]
    is_data = tokens.are_ids and not tokens.is_numbered and not np.ptp(grid - tokens.content)
    return 2 * np.count_nonzero(steps == 1) > len(steps) > 1 and not is_data
