"""How far apart two tensors are: exactly from their values, else as their sketches and summaries show."""

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from msprobe_core.compare.measure.integers import Mismatch, mismatch_of
from msprobe_core.compare.measure.rows import Padding, compare_rows
from msprobe_core.compare.pair.estimate import Difference, estimate, is_masked
from msprobe_core.compare.pair.run import INPUTS
from msprobe_core.dump.records import Dump, Leaf
from msprobe_core.io.free_text import same_text
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.pairwise import PairSums, pair_sums

_NEGLIGIBLE = 1e-5  # where one row could not be farther off even if it held all the error, the rows need no look
_ROWS_AT_ONCE = 1 << 13  # their arrays stay in the processor's cache
_ACTIVATIONS = (*INPUTS, "output")

Pair = tuple[Leaf, Leaf, float]
"""A tensor of the target, its golden partner, and the scale that divides the first."""


class _Stack(NamedTuple):
    """Pairs of one shape, each with its place among all that are being measured."""

    members: list[tuple[int, Leaf, Leaf]]
    scale: float
    valid: Array | None
    has_waves: bool


def plain_error(target: Leaf, golden: Leaf) -> float:
    """For two values that are not tensors. Only floats can be near one another."""
    ours, theirs = target.value, golden.value
    if ours == theirs or not all(isinstance(value, int | float | str) for value in (ours, theirs)):
        return 0.0
    if target.plain and golden.plain and not {target.plain.type, golden.plain.type} <= {"int", "float", "bool", "str"}:
        return 0.0  # the name of an object that each framework has its own class for
    is_near = isinstance(ours, float) and isinstance(theirs, float) and math.isfinite(ours - theirs)
    return abs(ours - theirs) / max(abs(ours), abs(theirs)) if is_near else float(not same_text(str(ours), str(theirs)))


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
        return self.measure_all([(target, golden, scale)])[0]

    def measure_all(self, pairs: Iterable[Pair]) -> list[Difference]:
        """The rows of all tensors of one shape are measured together, which takes a tenth of the time."""
        differences: list[Difference] = []
        stacks: dict[Hashable, _Stack] = {}
        for target, golden, scale in pairs:
            target, golden = self._target.with_sketch(target), self._golden.with_sketch(golden)
            difference, by_rows = self._of_whole(target, golden, scale)
            if by_rows and self._target.has_sketch(target) and self._golden.has_sketch(golden):
                valid = self._paddings[0].of(target)
                valid = self._paddings[1].of(golden) if valid is None else valid
                has_waves = target.tensor.row_sizes is None and golden.tensor.row_sizes is None
                key = target.tensor.shape, golden.tensor.shape, scale, id(valid), has_waves
                if key not in stacks:
                    stacks[key] = _Stack([], scale, valid, has_waves)
                stacks[key].members.append((len(differences), target, golden))
            differences.append(difference)
        for stack in stacks.values():
            most = max(1, _ROWS_AT_ONCE // (math.prod(stack.members[0][1].tensor.shape[:-1]) or 1))
            for start in range(0, len(stack.members), most):
                self._refine(differences, stack._replace(members=stack.members[start : start + most]))
        return differences

    def _of_whole(self, target: Leaf, golden: Leaf, scale: float) -> tuple[Difference, bool]:
        """The difference of the whole tensors, and whether their rows could tell more."""
        difference, tensor = estimate(target, golden, scale), target.tensor
        if difference.relation in ("shape", "layout", "mask"):
            return difference, False
        if tensor.data_name and not (is_masked(target) and is_masked(golden)):
            difference = self._from_files(target, golden, scale) or difference
        if bool(tensor.tally) != bool(golden.tensor.tally) and not (target.is_float or golden.is_float):
            return self._of_integers(target, golden, difference), False  # the statistics alone are blind to order
        if difference.relation == "nonfinite" or not (difference.error or difference.relation):
            return difference, False
        if not (target.is_float or golden.is_float):
            return self._of_integers(target, golden, difference), False
        if tensor.data_name and tensor.sketch is None:  # it has been read once, and measured exactly
            return difference, False
        if difference.method == "statistics":
            return difference, True
        is_activation = target.section in _ACTIVATIONS  # or a gradient; a weight's rows were only stored
        return difference, is_activation and not difference.error**2 * math.prod(tensor.shape[:-1]) < _NEGLIGIBLE**2

    def _refine(self, differences: list[Difference], stack: _Stack) -> None:
        places, targets, goldens = zip(*stack.members)
        ours = self._target.stacked_sketch(targets)
        theirs = None if ours is None else self._golden.stacked_sketch(goldens)
        if ours is not None and theirs is not None:
            ours = ours * (1 / stack.scale) if stack.scale != 1 else ours
            if not stack.has_waves:
                ours, theirs = ours.without_waves(), theirs.without_waves()
            wholes = [differences[place] for place in places]
            for place, refined in zip(places, compare_rows(ours, theirs, wholes, stack.valid)):
                differences[place] = refined
        elif len(places) > 1:  # a damaged sketch must not cost the others
            for member in stack.members:
                self._refine(differences, stack._replace(members=[member]))

    def mismatch(self, target: Leaf, golden: Leaf) -> Mismatch | None:
        return mismatch_of(self._target, target, self._golden, golden)

    def _of_integers(self, target: Leaf, golden: Leaf, difference: Difference) -> Difference:
        """An integer that is off by one is wholly wrong, so the error is the root of the share that differs."""
        if (mismatch := self.mismatch(target, golden)) is not None:
            error = math.sqrt(mismatch.differing / (target.size or 1))
            return Difference(error, "fingerprints" if target.tensor.tally or golden.tensor.tally else "tensors")
        spread = math.sqrt(max(golden.norm**2 - golden.size * (golden.tensor.mean or 0.0) ** 2, 1.0))
        return replace(difference, error=min(1.0, difference.error * max(1.0, golden.norm / spread)))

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
