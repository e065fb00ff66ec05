"""Requests may decode the same token at the same position. Only what the model made of them tells them apart."""

from collections import defaultdict

import numpy as np

from msprobe_core.compare.align.match.streams import NONE, Stream
from msprobe_core.compare.align.structure.run import Pieces
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.row_sketch import RESOLUTION

_MOST_LAYERS = 16


def reassign_equal_steps(stream: Stream, other: Stream, outputs: list[tuple[Pieces, Pieces]]) -> None:
    """Exchange the partners of such steps of `stream`, so that the `outputs` of paired layers are nearest."""
    by_token = defaultdict(list)
    for place in np.flatnonzero(stream.is_step & (stream.partner != NONE) & (stream.position != NONE)):
        by_token[stream.symbol[place], stream.position[place]].append(place)
    groups = [np.array(places) for places in by_token.values() if len(places) > 1]
    if not groups:
        return
    places = np.concatenate(groups)
    partners = stream.partner[places]
    usable = [pair for pair in outputs if _width(pair[0], stream) == _width(pair[1], other) != NONE]
    layers = usable[:: len(usable) // _MOST_LAYERS + 1]
    if not layers:
        return
    ours = np.stack([_features(layer[0], stream, places) for layer in layers])
    theirs = np.stack([_features(layer[1], other, partners) for layer in layers])
    for group in np.split(np.arange(len(places)), np.cumsum([len(group) for group in groups])[:-1]):
        distances = np.linalg.norm(ours[:, group, None] - theirs[:, None, group], axis=-1)
        costs = np.log(distances + RESOLUTION).sum(axis=0)  # a layer that agrees counts over many that a fault spoils
        for _ in group:
            own, partner = np.unravel_index(costs.argmin(), costs.shape)
            costs[own], costs[:, partner] = np.inf, np.inf
            stream.partner[places[group[own]]] = partners[group[partner]]
            other.partner[partners[group[partner]]] = places[group[own]]


def _width(output: Pieces, stream: Stream) -> int:
    """NONE unless it has a row for each token of each batch, in their order."""
    for tokens in stream.batches:
        piece = output[tokens.batch][0] if tokens.batch in output else None
        if piece is None or piece.shape[: piece.row_axes] not in (tokens.real.shape, (tokens.real.size,)):
            return NONE
    return next(iter(output.values()))[0].shape[-1]


def _features(output: Pieces, stream: Stream, places: Array) -> Array:
    features = np.zeros((len(places), 5))
    for number in np.unique(stream.batch[places]):
        tokens, is_own = stream.batches[number], stream.batch[places] == number
        piece = output[tokens.batch][0]
        rows = piece.rows(range(piece.row_axes)).features.reshape(*tokens.real.shape, -1)
        features[is_own] = rows[stream.row[places[is_own]], stream.column[places[is_own]]]
    return features
