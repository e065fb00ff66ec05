"""Pair the outputs of two models. Each one is paired, or excused, or a difference, or a doubt."""

import math
from typing import NamedTuple

import numpy as np

from msprobe_core.account import Doubt
from msprobe_core.experiment.results.leaves import Leaves, ResultLeaf, Unreadable
from msprobe_core.io.phrases import first_of
from msprobe_core.numerics.dtypes import Array, is_float
from msprobe_core.numerics.masks import FILL, has_finite_fills
from msprobe_core.record.isolation.arrays import arranged, best_layout, relative_error, same_axes

_AGREE = 0.5  # outputs under different names are the same output if they are this close; unrelated ones are √2 apart
_SAME = 0.05  # and this close, one is said to stand in the other's place
_MOST_NAMED = 3
_WITH_CALL = "make both return the same, with `call=`"


class OutputPair(NamedTuple):
    path: str
    golden_path: str
    axes: tuple[int, ...] = ()


class OutputPairing:
    """By path where both models have it, and the rest by their values."""

    def __init__(self, ours: Leaves, theirs: Leaves) -> None:
        self._ours, self._theirs = ours, theirs
        self.pairs: list[OutputPair] = []
        """Of numbers, with equally many on each side."""
        self.differences: list[str] = []
        """What differs beyond any rounding."""
        self.doubts: list[Doubt] = []
        self.lone_cache: list[str] = []
        """The paths in a cache that only one model returns."""
        self.notes: list[str] = []
        self._free, self._golden_free = dict(ours), dict(theirs)
        for path in ours:
            if path in theirs and self._is_same_place(path):
                self._pair(path, path, self._axes(path, path))
        self._pair_numbers_by_value()
        self._pair_plain_by_value()
        self._report_unpaired(self._free, "the target", theirs)
        self._report_unpaired(self._golden_free, "the golden model", ours)

    def _is_same_place(self, path: str) -> bool:
        """A place in a tuple means another output if one tuple has more, as (loss, logits) has."""
        is_named = not path.rpartition(".")[2].isdigit()
        sizes = _size(self._ours[path]), _size(self._theirs[path])
        return is_named or sizes[0] == sizes[1] or self._ours.keys() == self._theirs.keys()

    def _axes(self, path: str, golden_path: str) -> tuple[int, ...]:
        values, golden = self._ours[path].values, self._theirs[golden_path].values
        if values is None or golden is None or values.size != golden.size or values.shape == golden.shape:
            return ()
        return best_layout(values, golden)[1]

    def _pair_numbers_by_value(self) -> None:
        rivals = [
            (*best_layout(ours.values, theirs.values), path, golden_path, same_axes(ours.shape, theirs.shape))
            for path, ours in self._free.items()
            for golden_path, theirs in self._golden_free.items()
            if ours.values is not None and theirs.values is not None and ours.values.size == theirs.values.size > 0
        ]
        for error, axes, path, golden_path, is_alike in sorted(rivals, key=lambda rival: rival[0]):
            if path in self._free and golden_path in self._golden_free and (error < _AGREE or is_alike):
                self._pair(path, golden_path, axes)

    def _pair_plain_by_value(self) -> None:
        for path, ours in list(self._free.items()):
            equal = (key for key, theirs in self._golden_free.items() if _is_same_plain(ours, theirs))
            if (golden_path := next(equal, None)) is not None:
                self._pair(path, golden_path, ())

    def _pair(self, path: str, golden_path: str, axes: tuple[int, ...]) -> None:
        ours, theirs = self._free.pop(path), self._golden_free.pop(golden_path)
        if unreadable := next((leaf.plain for leaf in (ours, theirs) if isinstance(leaf.plain, Unreadable)), None):
            message = f"{path} is a {unreadable.kind}, whose values cannot be read"
            self.doubts.append(Doubt("unreadable_output", message, "turn it into tensors or numbers, with `call=`"))
        elif _size(ours) != _size(theirs) or not _size(ours):
            if not _is_same_plain(ours, theirs):
                self.differences.append(f"{path} is {_shown(ours)} here and {_shown(theirs)} in the golden model")
        else:
            self.pairs.append(OutputPair(path, golden_path, axes))
            self._check_numbers(self.pairs[-1])

    def _check_numbers(self, pair: OutputPair) -> None:
        ours, theirs = self._ours[pair.path], self._theirs[pair.golden_path]
        if ours.shape != theirs.shape and _size(ours) != 1:
            message = f"{pair.path} is {_shown(ours)} here and {_shown(theirs)} in the golden model"
            self.doubts.append(Doubt("output_shape", message, f"if that is intended, {_WITH_CALL}"))
        if {ours.has_gradient, theirs.has_gradient} == {True, False}:
            here, there = ("a gradient", "none") if ours.has_gradient else ("no gradient", "one")
            self.differences.append(
                f"{pair.path} has {here} here and {there} in the golden model (`gradients=False` leaves that out)"
            )
        if _size(ours) != 1 and pair_error(pair, self._ours, self._theirs) > _AGREE:
            others = (path for path, other in self._theirs.items() if other.shape == ours.shape)
            for other in others:
                if pair_error(OutputPair(pair.path, other), self._ours, self._theirs) < _SAME:
                    self.differences.append(f"{pair.path} holds what the golden model has in {other}")
                    break

    def _report_unpaired(self, free: Leaves, owner: str, others: Leaves) -> None:
        has_rival_cache = any(leaf.in_cache for leaf in others.values())
        cached = [path for path, leaf in free.items() if leaf.in_cache and not has_rival_cache]
        self.lone_cache += cached
        if cached:
            self.notes.append(f"only {owner} returns a cache for later calls, so that was not compared")
        unpaired = [path for path, leaf in free.items() if path not in cached and not _is_bookkeeping(path, leaf)]
        if unpaired:
            message = f"only {owner} has {first_of(unpaired, _MOST_NAMED)}"
            self.doubts.append(Doubt("unpaired_output", message, _WITH_CALL))


def pair_error(pair: OutputPair, ours: Leaves, theirs: Leaves) -> float:
    """1 if a later pass has lost the output or changed its size."""
    values, golden = ours.get(pair.path, ResultLeaf()).values, theirs.get(pair.golden_path, ResultLeaf()).values
    if values is None or golden is None or values.size != golden.size:
        return 1.0
    return output_error(values, arranged(golden, pair.axes, values.shape))


def output_error(values: Array, golden: Array) -> float:
    """Indices and counts are right or wrong, however large they are. A mask's fills must not hide the other values."""
    if not is_float(values.dtype.name) and not is_float(golden.dtype.name):
        return math.sqrt(np.count_nonzero(values != golden) / max(values.size, 1))
    if has_fills(golden):
        is_fill, is_golden_fill = values <= FILL, golden <= FILL
        if not np.array_equal(is_fill, is_golden_fill):
            return 1.0
        return relative_error(values[~is_fill], golden[~is_fill])
    return relative_error(values, golden)


def has_fills(values: Array) -> bool:
    if "float" not in values.dtype.name or not (values <= FILL).any():
        return False
    rest = np.abs(values[values > FILL].astype(np.float64))
    return bool(rest.size) and has_finite_fills(float(rest.max()), float(values[values <= FILL].max()))


def _is_bookkeeping(path: str, leaf: ResultLeaf) -> bool:
    """A private flag of an object, such as a distribution's `_validate_args`, is no result."""
    is_numbers = leaf.values is not None and is_float(leaf.values.dtype.name)
    return path.rpartition(".")[2].startswith("_") and not is_numbers and not leaf.is_tensor


def _is_same_plain(ours: ResultLeaf, theirs: ResultLeaf) -> bool:
    """Of two leaves without numbers; an empty tensor is one."""
    if _size(ours) or _size(theirs):
        return False
    return ours.shape == theirs.shape and bool(ours.plain == theirs.plain)


def _size(leaf: ResultLeaf) -> int | None:
    return None if leaf.values is None else leaf.values.size


def _shown(leaf: ResultLeaf) -> str:
    return f"{leaf.plain!r:.60}" if leaf.values is None else f"of shape {list(leaf.values.shape)}"
