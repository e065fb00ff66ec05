"""What the masks and the biases of an attention add to each score."""

import math

import numpy as np

from msprobe_core.compare.attention.form import Attention, Band, Term
from msprobe_core.dump.records import Dump
from msprobe_core.numerics import fingerprint
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.masks import FILL
from msprobe_core.numerics.summary import summarise

HIDDEN = -99.0
"""A score this far below the best of its row has no weight. Swin's masks add -100."""
_SAME_PLACES = 1e-4  # of a mask's norm; one element of a hundred million is as much


def offsets(attention: Attention, terms: list[Term]) -> Array | None:
    """By batch, head, query and key, where an axis may have length 1; -inf where hidden. None if a mask is unknown.

    A bias of which only the statistics are known counts as 0.
    """
    total = np.where(attention.band.hidden(*attention.shape[2:]), -np.inf, 0).astype(np.float32)[None, None]
    for term in terms:
        values = _values(attention.side.dump, term)
        if values is None:
            return None
        if term.kind == "added":
            values = np.where(values <= FILL, -np.inf, values) * term.factor
        else:
            values = np.where((values != 0) == (term.kind == "hides"), -np.inf, 0)
        total = total + _by_head(values.astype(np.float32), term, attention)
    return np.where((total <= FILL) | (total < total.max(-1, keepdims=True) + HIDDEN), -np.inf, total)


def hidden_share(attention: Attention) -> float | None:
    """The share of the scores that are hidden, where statistics tell it."""
    shares = [float(attention.band.hidden(*attention.shape[2:]).mean())]
    for term in attention.terms:
        marked = _marked(term) / term.leaf.size
        shares.append(1 - marked if term.kind == "shows" else marked)
    hiding = [share for share in shares if share]
    return sum(hiding) if len(hiding) < 2 else None


def idle_mask(attention: Attention) -> Term | None:
    """A mask that leaves the scores which it marks in the softmax."""
    for term in attention.terms:
        tensor = term.leaf.tensor
        if term.kind != "added":
            if term.factor > HIDDEN:
                return term
        # Of numbers from 0 to 1, only those two equal their squares.
        elif (tensor.min, tensor.max) == (0, 1) and math.isclose(
            (tensor.mean or 0.0) * term.leaf.size, term.leaf.norm**2, rel_tol=1e-4
        ):
            return term
    return None


def working_terms(attention: Attention) -> list[Term]:
    idle = idle_mask(attention)
    return [term for term in attention.terms if term is not idle]


def biases(attention: Attention) -> list[Term]:
    """The added terms that hold more than a mask."""
    added = (term for term in working_terms(attention) if term.kind == "added")
    return [term for term in added if (rest := term.leaf.tensor.masked or term.leaf.tensor).max != rest.min]


def band_of(hidden: Array) -> Band | None:
    """The band that hides just these positions of a matrix, if there is one."""
    queries, keys = np.nonzero(~hidden)
    if not queries.size:
        return None
    behind, ahead = int((queries - keys).max()), int((keys - queries).max())
    band = Band(behind if behind < len(hidden) - 1 else math.inf, ahead if ahead < hidden.shape[1] - 1 else math.inf)
    return band if np.array_equal(band.hidden(*hidden.shape), hidden) else None


def _by_head(values: Array, term: Term, attention: Attention) -> Array:
    if values.ndim <= 4 and (term.scores == attention.shape or math.prod(values.shape[:-2]) == 1):
        return values
    return np.broadcast_to(values, term.scores).reshape(attention.shape)


def _marked(term: Term) -> int:
    """The number of a mask's fills, or of its true elements. A condition may hold those as floats."""
    leaf = term.leaf
    if leaf.tensor.masked:
        return leaf.tensor.masked.fills
    return 0 if leaf.is_float and term.kind == "added" else round((leaf.tensor.mean or 0.0) * leaf.size)


def _values(dump: Dump, term: Term) -> Array | None:
    """The stored ones, or else those of the causal mask or window that has the tensor's fingerprint."""
    leaf = term.leaf
    if (stored := dump.values(leaf)) is not None:
        return stored.astype(np.float32)
    masked, count = leaf.tensor.masked, _marked(term)
    if not masked and (leaf.tensor.min is None or leaf.tensor.min <= FILL):
        return None
    if not count:
        return np.zeros((1, 1), np.float32)
    known = masked.where if masked else leaf.fingerprint
    if known is None or len(leaf.shape) < 2:
        return None
    for matrix in _bands(leaf.shape[-2], leaf.shape[-1], count // math.prod(leaf.shape[:-2])):
        own = summarise(np.broadcast_to(matrix, leaf.shape).astype(np.float32))
        if fingerprint.distance(own.fingerprint, own.norm, known, math.sqrt(count)) <= _SAME_PLACES * own.norm:
            return np.where(matrix, -np.inf if masked else 1.0, 0.0)
    return None


def _bands(queries: int, keys: int, count: int) -> list[Array]:
    """The usual masks that have this many true elements, whether those are the hidden or the visible ones."""
    diagonals = np.arange(1 - queries, keys)
    lengths = np.minimum(queries, keys - diagonals) - np.maximum(0, -diagonals)
    earlier = keys - queries
    bands = [Band(ahead=ahead) for ahead in range(-1, keys)] + [Band(behind) for behind in range(-1, queries)]
    bands += [Band(reach - earlier, ahead + earlier) for reach in range(keys) for ahead in (0, reach)]
    found = []
    for band in bands:
        visible = int(lengths[(diagonals <= band.ahead) & (-diagonals <= band.behind)].sum())
        if visible == count:
            found.append(~band.hidden(queries, keys))
        if queries * keys - visible == count:
            found.append(band.hidden(queries, keys))
    return found
