"""Tell the positions of tokens from their ids. Aligning two runs needs the positions in clear."""

from collections import deque

import numpy as np

from msprobe_core.numerics.dtypes import Array

_LATEST_START = 2  # RoBERTa counts from 2
_REMEMBERED = 8  # tensors; a step of decoding has a few that count


class PositionFinder:
    def __init__(self) -> None:
        self._ends: deque[frozenset[int]] = deque(maxlen=_REMEMBERED)
        """For the latest tensors of positions, where each of their sequences ended."""

    def are_positions(self, values: Array, is_named: bool) -> bool:
        """Whether each element counts on from its neighbours, starts a sequence, or goes on with an earlier one.

        `is_named` says that the argument's name calls them positions, as is needed where recording starts in mid-text.
        """
        flat = values.ravel().astype(np.int64)
        steps = np.diff(flat)
        is_even = steps[1:] == steps[:-1]
        counts = (flat >= -1) & (flat <= _LATEST_START)
        for offset in range(3):
            counts[offset : offset + len(is_even)] |= is_even
        counts[1:] |= steps == 1
        rest = flat[~counts]
        if len(rest) and not is_named and not self._go_on(rest):
            return False
        ends = frozenset(flat[np.append(steps != 1, True)].tolist())
        if ends not in self._ends:
            self._ends.append(ends)
        return True

    def _go_on(self, starts: Array) -> bool:
        """They may also repeat the last positions, or skip one by a fault."""
        found = set(starts.tolist())
        return any(
            all(start - step in ends for start in found) for ends in self._ends for step in range(_LATEST_START + 1)
        )
