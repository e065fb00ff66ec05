"""An engine's model returns hidden states, and its logits are computed afterwards, for some of the rows only."""

import math

import numpy as np

from msprobe_core.compare.align.match.streams import NONE
from msprobe_core.compare.align.structure.batches import Batch
from msprobe_core.compare.align.structure.outline import is_output
from msprobe_core.compare.align.structure.pieces import Piece
from msprobe_core.compare.align.structure.run import Module, Run
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.row_sketch import RESOLUTION


def adopt_head(run: Run, other: Run) -> dict[Module, Module]:
    """Put a head that is called after the model inside it, if the other run has it there. Returns the two heads."""
    if len(run.roots) < 2 or len(other.roots) != 1:
        return {}
    (first, *later), (whole,) = run.roots, other.roots
    hidden, logits = _rows_place(first), _rows_place(whole)
    if hidden is None or logits is None or not whole.children or _width(first, hidden) == _width(whole, logits):
        return {}
    outputs = ((module, place) for module in later if (place := _rows_place(module)))
    head, place = next((found for found in outputs if _width(*found) != _width(first, hidden)), (None, ""))
    if head is None or not head.path:
        return {}
    root = Module("", 0, first.calls, run.roots[:] if first.path else first.children + later)
    root.tensors = {at: pieces for at, pieces in first.tensors.items() if not is_output(at)}
    root.tensors[logits], root.weights = head.tensors[place], {} if first.path else first.weights
    run.roots[:] = [root]
    other_head = whole.children[-1]
    if (other_place := _rows_place(other_head)) is None or other_head.children:
        return {root: whole}
    other_head.tensors[other_place] = whole.tensors[logits]  # a head outside includes any scale or cap of the logits
    if not head.weights:  # it is handed the module that holds them
        other_head.weights = {}
    return {root: whole, head: other_head}


def chosen_rows(run: Run, grids: dict[Batch, Array], ends: dict[Batch, Array]) -> dict[Batch, Array]:
    """The tokens of the rows that the head is given, where those are copies of some rows of the hidden states.

    One row for each sequence must be its last, since any other is a fault.
    """
    found = {}
    for batch, grid in grids.items():
        calls = list(batch.passes[-1].walk())
        given = [piece for piece in calls[-1].inputs.values() if _has_rows(piece)][:1]
        if not given or not 0 < _count(given[0]) < grid.size:
            continue
        outputs = (piece for call in reversed(calls[:-1]) for piece in call.outputs if _has_rows(piece))
        hidden = next(outputs, None)
        if hidden is None or hidden.shape[-1] != given[0].shape[-1]:
            continue
        if hidden.shape[:-1] not in (grid.shape, (grid.size,)):
            continue
        tokens = _copied_tokens(given[0], hidden, grid.ravel(), ends[batch])
        if tokens is not None and (len(tokens) > len(ends[batch]) or np.isin(tokens, [NONE, *ends[batch]]).all()):
            found[batch] = tokens
    return found


def _copied_tokens(part: Piece, whole: Piece, tokens: Array, ends: Array) -> Array | None:
    """Sequences that begin alike have equal rows. Of those, a last token's is taken, and each only once."""
    rows, candidates = (piece.rows(range(piece.row_axes)) for piece in (part, whole))
    features, preference = candidates.features, 1 + np.isin(tokens, ends)
    taken = []
    for row, norm in zip(rows.features, rows.norms):
        copies = np.flatnonzero(np.abs(features - row).max(axis=1) <= 10 * RESOLUTION * norm)
        if not len(copies):
            return None
        taken.append(copies[preference[copies].argmax()])
        preference[taken[-1]] = 0
    return np.asarray(tokens[taken])


def _has_rows(piece: Piece) -> bool:
    return piece.is_float and piece.row_axes == len(piece.shape) - 1 > 0


def _count(piece: Piece) -> int:
    return math.prod(piece.shape[:-1])


def _rows_place(module: Module) -> str | None:
    """That of its first output that is no loss."""
    firsts = ((place, next(iter(pieces.values()))[0]) for place, pieces in module.tensors.items() if is_output(place))
    return next((place for place, piece in firsts if piece.is_float and len(piece.shape) > 1), None)


def _width(module: Module, place: str) -> int:
    return next(iter(module.tensors[place].values()))[0].shape[-1]
