"""Keep out of a dump whatever gives token ids away beyond the four statistics.

Ids show in the integers themselves, in the rows of an embedding table and of its gradient, and in the column of a
token's label or likeliest successor.
"""

import math
import re
from collections import deque
from collections.abc import Sequence

import numpy as np

from msprobe_core.dump.entries import Entry, exact_type
from msprobe_core.numerics.dtypes import Array, canonical_dtype, numpy_dtype
from msprobe_core.numerics.numbering import NUMBER, numbers_of, tally_of
from msprobe_core.numerics.row_sketch import RowSketch
from msprobe_core.numerics.summary import Summary
from msprobe_core.record.values.positions import PositionFinder
from msprobe_core.record.values.vocabulary import VocabularySizes

_MOST_SOLVABLE = 1 << 14  # elements; the sixteen equations of a fingerprint say nothing of more
_SMALL_INDICES = 16  # below this lie classes and experts, and of a vocabulary only its special tokens
_PEAKED = 1 / 3  # a label has at least half of the squared norm of its row in the gradient of a cross entropy
_REMEMBERED = 32  # tensors of ids, whose copies in a float dtype are recognised
_WEIGHT_ROW = re.compile(r"\.parameters|\.gradients\.")

Blocks = dict[str, bytes | None]
"""What is to be stored of a tensor, by its key in the entry."""


class TokenGuard:
    def __init__(self) -> None:
        self.vocabulary = VocabularySizes()
        self._positions = PositionFinder()
        self._norms: deque[float] = deque(maxlen=_REMEMBERED)
        self._known_norms: frozenset[float] = frozenset()

    def watches(self, entry: Entry, summary: Summary) -> bool:
        """Whether a tensor may give ids away. Few do, and it is asked of each."""
        if exact_type(entry["dtype"]) is not None or summary.norm in self._known_norms:
            return True
        return self.vocabulary.concerns(tuple(entry.get("global_shape") or entry["shape"]))

    def conceal(self, entry: Entry, summary: Summary, row: str) -> Blocks:
        """For a tensor that it watches: change the entry, which has its summary, and give the blocks to store."""
        if exact_type(entry["dtype"]) is None:
            return self._of_floats(entry, summary, row)
        return blocks_of(summary) if _WEIGHT_ROW.search(row) else self._of_integers(entry, summary, row)

    def _of_integers(self, entry: Entry, summary: Summary, row: str) -> Blocks:
        size, dtype = math.prod(entry["shape"]), canonical_dtype(entry["dtype"])
        is_mask = summary.min >= 0 and summary.max <= 1
        spans_vocabulary = any(map(self.vocabulary.is_size, entry["shape"][-1:]))
        if summary.values is None:
            if size <= _MOST_SOLVABLE and not is_mask:
                del entry["fingerprint"]
            is_harmless = dtype == "int8" or (is_mask and not spans_vocabulary)
            return {"sketch": summary.sketch} if is_harmless else {}
        values = np.frombuffer(summary.values, numpy_dtype(dtype)).reshape(entry["shape"])
        marks_tokens = spans_vocabulary and _is_scattered(values)
        if not marks_tokens and self._are_harmless(values, summary, row):
            return {"values": summary.values}
        replace_fingerprint(entry, values)
        if marks_tokens:
            return {}
        self._norms.append(summary.norm)
        self._known_norms = frozenset(self._norms)
        return {"numbers": numbers_of(values).astype(NUMBER).tobytes()}

    def _are_harmless(self, values: Array, summary: Summary, row: str) -> bool:
        """Masks, positions and small indices. Of one value or two, the statistics and the numbers would tell all."""
        if summary.min >= 0 and summary.max <= 1:
            return True
        if self._positions.are_positions(values, is_named="position" in row.rpartition(".")[2]):
            return True
        has_few_tokens = 0 < self.vocabulary.largest <= 2 * _SMALL_INDICES
        if summary.max < _SMALL_INDICES and not has_few_tokens:
            return True
        return bool(((values == summary.min) | (values == summary.max)).all())

    def _of_floats(self, entry: Entry, summary: Summary, row: str) -> Blocks:
        vocabulary, shape = self.vocabulary, tuple(entry.get("global_shape") or entry["shape"])
        if summary.norm in self._known_norms and float(summary.max).is_integer():  # ids that were cast
            del entry["fingerprint"]
            return {}
        is_table = vocabulary.is_table(shape) and (_WEIGHT_ROW.search(row) or not vocabulary.is_token_count(shape[0]))
        if summary.sketch is None:
            return {"values": summary.values}
        if is_table:
            return {"folded": RowSketch.from_stored(summary.sketch, entry["shape"]).flattened().stored()}
        if vocabulary.is_second_axis(shape):
            return {}
        if vocabulary.is_size(shape[-1]) and not _WEIGHT_ROW.search(row) and _is_peaked(summary, entry["shape"]):
            return {"row_sizes": RowSketch.from_stored(summary.sketch, entry["shape"]).without_waves().stored()}
        return {"sketch": summary.sketch}


def blocks_of(summary: Summary) -> Blocks:
    return {"sketch": summary.sketch, "values": summary.values}


def replace_fingerprint(entry: Entry, values: Array) -> None:
    """A fingerprint is linear, so that a few integers can be solved from it."""
    entry["tally"] = tally_of(values)
    if values.size <= _MOST_SOLVABLE:
        del entry["fingerprint"]


def _is_peaked(summary: Summary, shape: Sequence[int]) -> bool:
    """Whether a few elements may make up much of a row, whose waves would show their columns.

    They may in probabilities, in logits that were filtered for sampling, and in the gradient of a cross entropy.
    """
    if summary.masked is not None or summary.min >= 0:
        return True
    return max(summary.max, -summary.min) * math.sqrt(math.prod(shape[:-1]) / _PEAKED) >= summary.norm


def _is_scattered(values: Array) -> bool:
    """Whether a few lone elements stand out of one common value, as in a one-hot code or in counts of tokens."""
    flat = values.ravel()
    common = np.partition(flat, len(flat) // 2)[len(flat) // 2]
    stands_out = flat != common
    count = np.count_nonzero(stands_out)
    has_neighbour = np.count_nonzero(stands_out[1:] & stands_out[:-1])
    return 2 * has_neighbour < count <= len(flat) // 2
