"""How far apart two tensors are: exactly from their values, else as their sketches and summaries show."""

import math
from collections.abc import Hashable

import numpy as np

from msprobe_core.compare.measure.rows import Padding, compare_rows
from msprobe_core.compare.pair.estimate import Difference, estimate, is_masked
from msprobe_core.compare.pair.run import INPUTS
from msprobe_core.dump.records import Dump, Leaf
from msprobe_core.numerics.dtypes import Array, is_float
from msprobe_core.numerics.pairwise import PairSums, pair_sums

_NEGLIGIBLE = 1e-5  # where one row could not be farther off even if it held all the error, the rows need no look


def plain_error(target: Leaf, golden: Leaf) -> float:
    """For two values that are not tensors. Only floats can be near one another."""
    ours, theirs = target.value, golden.value
    if ours == theirs or not all(isinstance(value, int | float | str) for value in (ours, theirs)):
        return 0.0
    if target.plain and golden.plain and not {target.plain.type, golden.plain.type} <= {"int", "float", "bool", "str"}:
        return 0.0  # the name of an object that each framework has its own class for
    is_near = isinstance(ours, float) and isinstance(theirs, float) and math.isfinite(ours - theirs)
    return abs(ours - theirs) / max(abs(ours), abs(theirs)) if is_near else float(str(ours) != str(theirs))


class Ruler:
    """Measures the tensors of two dumps, reading each pair of files once."""

    def __init__(self, target: Dump, golden: Dump) -> None:
        self._target, self._golden = target, golden
        self._sums: dict[Hashable, PairSums | None] = {}
        self._paddings = Padding(target), Padding(golden)
        self.unreadable: dict[str, str] = {}
        """Why a tensor file could not be read, by its path."""

    def measure(self, target: Leaf, golden: Leaf, scale: float = 1.0) -> Difference:
        """`scale` divides the target."""
        target, golden = self._target.with_sketch(target), self._golden.with_sketch(golden)
        difference = estimate(target, golden, scale)
        if difference.relation in ("shape", "layout", "mask"):
            return difference
        if target.data_name and not (is_masked(target) and is_masked(golden)):
            difference = self._from_files(target, golden, scale) or difference
        if difference.relation == "nonfinite" or not (difference.error or difference.relation):
            return difference
        if not (is_float(target.dtype) or is_float(golden.dtype)):
            return self._of_integers(target, golden, difference)
        if target.data_name and target.tensor.sketch is None:  # it has been read once, and measured exactly
            return difference
        is_activation = target.section in (*INPUTS, "output") and target.call.kind != "parameters_grad"
        if difference.method != "statistics" and not is_activation:  # a weight has many rows, and they are no tokens
            return difference
        if difference.method != "statistics" and difference.error**2 * math.prod(target.shape[:-1]) < _NEGLIGIBLE**2:
            return difference
        ours = self._target.sketch(target)
        theirs = None if ours is None else self._golden.sketch(golden)
        if ours is None or theirs is None:
            return difference
        masks = (padding.of(leaf) for padding, leaf in zip(self._paddings, (target, golden)))
        valid = next((mask for mask in masks if mask is not None), None)
        return compare_rows(ours * (1 / scale) if scale != 1 else ours, theirs, difference, valid)

    def unequal(self, target: Leaf, golden: Leaf) -> Array | None:
        """Which elements differ, where both dumps keep the tensor whole."""
        ours, theirs = self._target.values(target), self._golden.values(golden)
        if ours is None or theirs is None or ours.size != theirs.size:
            return None
        return np.atleast_1d(ours != theirs.reshape(ours.shape))

    def _of_integers(self, target: Leaf, golden: Leaf, difference: Difference) -> Difference:
        """An integer that is off by one is wholly wrong, so the error is the root of the share that differs."""
        if (unequal := self.unequal(target, golden)) is not None:
            return Difference(math.sqrt(unequal.mean()) if unequal.size else 0.0, "tensors")
        spread = math.sqrt(max(golden.norm**2 - golden.size * (golden.tensor.mean or 0.0) ** 2, 1.0))
        return difference._replace(error=min(1.0, difference.error * max(1.0, golden.norm / spread)))

    def _from_files(self, target: Leaf, golden: Leaf, scale: float) -> Difference | None:
        sums = self.sums(target, golden)
        if sums is None or not math.isfinite(sums.aa + sums.bb):
            return None
        if sums.mismatched:
            return Difference(1.0, "tensors", "nonfinite")
        squared = sums.dd if scale == 1 else max(0.0, sums.aa / scale**2 - 2 * sums.ab / scale + sums.bb)
        return Difference(math.sqrt(squared / (max(sums.aa / scale**2, sums.bb) or 1.0)), "tensors")

    def sums(self, target: Leaf, golden: Leaf) -> PairSums | None:
        """None unless both tensors were saved, can be read, and have one size."""
        a, b = target.tensor, golden.tensor
        if not (a.data_name and b.data_name) or target.size != golden.size:
            return None
        key = (a.origin or a.data_name, b.origin or b.data_name)
        if key not in self._sums:
            arrays = self.load(target, golden)
            self._sums[key] = arrays and pair_sums(*arrays)
        return self._sums[key]

    def load(self, target: Leaf, golden: Leaf) -> tuple[Array, Array] | None:
        """Both saved tensors, mapped into memory; None if either is absent or unreadable."""
        arrays = []
        for dump, leaf in ((self._target, target), (self._golden, golden)):
            if not leaf.data_name:
                return None
            try:
                arrays.append(dump.load(leaf))
                if arrays[-1].size != leaf.size or arrays[-1].dtype.kind in "OSUMm" or arrays[-1].dtype.names:
                    raise ValueError("it does not hold the tensor that dump.json describes")
            except (OSError, ValueError) as error:
                self.unreadable[f"{dump.folder}: {leaf.data_name}"] = str(error)
                return None
        return arrays[0], arrays[1]
