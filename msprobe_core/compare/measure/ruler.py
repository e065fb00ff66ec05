"""How far apart two tensors are: exactly from their files, else as their summaries show."""

import math
from collections.abc import Hashable

from msprobe_core.compare.pair.estimate import Difference, estimate
from msprobe_core.dump.records import Dump, Leaf
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.pairwise import PairSums, pair_sums


class Ruler:
    """Measures the tensors of two dumps, reading each pair of files once."""

    def __init__(self, target: Dump, golden: Dump) -> None:
        self._target, self._golden = target, golden
        self._sums: dict[Hashable, PairSums | None] = {}
        self.unreadable: dict[str, str] = {}
        """Why a tensor file could not be read, by its path."""

    def measure(self, target: Leaf, golden: Leaf, scale: float = 1.0) -> Difference:
        rough = estimate(target, golden, scale)
        if not target.data_name or rough.relation in ("shape", "layout", "mask"):
            return rough
        sums = self.sums(target, golden)
        if sums is None or not math.isfinite(sums.aa + sums.bb):
            return rough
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
