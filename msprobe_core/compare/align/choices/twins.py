"""Samples of one prompt have equal logits until they part. Which row of a decoding run chose which next token?"""

from collections import defaultdict

import numpy as np

from msprobe_core.compare.align.match.sequences import Arrangement, TokenMap
from msprobe_core.compare.align.match.streams import NONE
from msprobe_core.numerics.dtypes import Array


def neighbours(tokens: TokenMap) -> tuple[Array, Array]:
    """Each token that its sequence goes on from, and the token after it."""
    order = np.lexsort((tokens.position, tokens.sequence))
    goes_on = np.diff(tokens.sequence[order]) == 0
    return order[:-1][goes_on], order[1:][goes_on]


def histories(tokens: TokenMap) -> Array:
    """A number for each token, equal for twins: equal tokens after equal texts. A cached prefix may be any text."""
    before = np.full(tokens.count, NONE)
    earlier, later = neighbours(tokens)
    before[later] = earlier
    found = np.zeros(tokens.count, int)
    known: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    for token in np.lexsort((before == NONE, tokens.position)).tolist():
        by_past = known[tokens.symbol[token], tokens.position[token]]
        if before[token] == NONE and by_past:
            found[token] = next(iter(by_past.values()))
        else:
            found[token] = by_past.setdefault(NONE if before[token] == NONE else found[before[token]], token)
    return found


def choosers(tokens: TokenMap, side: Arrangement, history: Array) -> Array:
    """For each token, the twin in whose row `side` chose the next one. NONE unless the twins kept their rows."""
    after, row = np.full((2, tokens.count), NONE)
    earlier, later = neighbours(tokens)
    after[earlier] = later
    for ends in side.ends.values():
        row[ends] = np.arange(len(ends))
    groups = defaultdict(list)
    for token in np.lexsort((row, -tokens.position)).tolist():
        if row[token] != NONE:
            groups[history[token]].append(token)
    found = np.arange(tokens.count)
    for twins in (np.array(group) for group in groups.values() if len(group) > 1):
        found[twins] = NONE
        sequels = after[twins]
        if NONE in sequels or NONE in found[sequels] or np.ptp(side.batch[twins]) or np.ptp(side.batch[sequels]):
            continue
        rows = row[found[sequels]]
        if np.array_equal(np.sort(rows), row[twins]):
            found[twins[np.argsort(rows)]] = twins
    return found
