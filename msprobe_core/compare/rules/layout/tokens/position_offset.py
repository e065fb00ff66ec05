"""`position_offset`: the values depart only where the run gave its tokens other positions."""

import numpy as np

from msprobe_core.compare.align.match.streams import NONE
from msprobe_core.compare.rules.layout.blamed import Blamed, LayoutReason


def position_offset(blamed: Blamed) -> LayoutReason | None:
    tokens, taker = blamed.merger.tokens, blamed.arrangement.position_taker
    given, other = blamed.arrangement.given, blamed.other_arrangement.given
    if taker is None:
        return None
    right = np.where(other == NONE, tokens.position, other)
    shift = np.where(given == NONE, 0, given - right)
    if not taker.weights:  # without a table of positions, only their differences count
        base = np.zeros(tokens.count, int)
        base[tokens.sequence[tokens.position == 0]] = shift[tokens.position == 0]
        shift = shift - base[tokens.sequence]
    wrong = np.flatnonzero(shift)
    earliest = np.full(tokens.count, tokens.count)
    np.minimum.at(earliest, tokens.sequence[wrong], tokens.position[wrong])
    if not blamed.departs_only_at(earliest[tokens.sequence] < tokens.count):
        return None
    is_causal = blamed.departs_only_at(tokens.position >= earliest[tokens.sequence])
    if not is_causal and np.isin(wrong, blamed.departing_tokens).mean() < 0.5:
        return None
    first = wrong[tokens.position[wrong].argmin()]
    message = (
        f"{len(wrong):,} tokens are given other positions, such as {given[first]} for {given[first] - shift[first]},"
        f" and the values depart only {'from those on' if is_causal else 'in their sequences'}"
    )
    return LayoutReason("position_offset", message, {"offset": int(shift[first])}, None if taker.children else taker)
