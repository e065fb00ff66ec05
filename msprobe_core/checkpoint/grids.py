"""Hold a weight that lies on a grid to the one that it was quantised from."""

from typing import NamedTuple

import numpy as np

from msprobe_core.checkpoint.packed import Unpacked
from msprobe_core.checkpoint.weights import StoredWeight
from msprobe_core.numerics.dtypes import Array, is_float
from msprobe_core.quantisation.faults import Fidelity, Rescaling, fidelity_of, rescaling_of
from msprobe_core.quantisation.grids import Grid, assumed_grid, find_grid, may_be_on_grid

_COMPENSATED = 2.5  # times the noise of rounding. Only a run shows whether more is of use


class QuantisedWeight(NamedTuple):
    weight: Array
    original: Array
    grid: Grid
    words: str
    """Its format, and the side that has it."""

    def fidelity(self) -> Fidelity:
        return fidelity_of(self.weight, self.original, self.grid)

    def rescaling(self) -> Rescaling | None:
        return rescaling_of(self.weight, self.original, self.grid, (0, 1))

    def judged(self, fidelity: Fidelity) -> tuple[bool, str]:
        """Whether it is sound, and that in words."""
        if fidelity.fault:
            return False, f"{self.words}, and {fidelity.fault.message}"
        if not fidelity.is_compensated:
            return True, self.words
        is_usual = fidelity.error <= _COMPENSATED * self.grid.noise
        if is_usual:
            return (
                True,
                f"{self.words}, with more than rounding's error, as GPTQ leaves: only a run shows if that is sound",
            )
        return False, f"{self.words}, with {fidelity.error / self.grid.noise:.1f} times the error of rounding"


def quantised_weight(target: StoredWeight, golden: StoredWeight) -> QuantisedWeight | None:
    """None unless just one of two float matrices lies on a grid."""
    are_floats = is_float(target.dtype.name) and is_float(golden.dtype.name)
    if target.shape != golden.shape or len(target.shape) < 2 or not target.size or not are_floats:
        return None
    sides = target, golden
    sources = [side.pieces[0].source for side in sides]
    suspects = [isinstance(source, Unpacked) or _may_be_on_grid(side) for source, side in zip(sources, sides)]
    if not any(suspects):
        return None
    matrices = [side.array().astype(np.float32).reshape(side.shape[0], -1) for side in sides]
    grids = [find_grid(matrix) if is_suspect else None for matrix, is_suspect in zip(matrices, suspects)]
    for which, source in enumerate(sources):
        if isinstance(source, Unpacked):
            grids[which] = grids[which] or assumed_grid(matrices[which], source.parts.bits)
    which = int(grids[0] is None)
    if (grid := grids[which]) is None or grids[1 - which] is not None:
        return None
    packing = f", {sources[which]}" if isinstance(sources[which], Unpacked) and str(sources[which]) else ""
    words = f"it is {grid} {'in the golden checkpoint' if which else 'here'}{packing}"
    return QuantisedWeight(matrices[which], matrices[1 - which], grid, words)


def _may_be_on_grid(weight: StoredWeight) -> bool:
    return may_be_on_grid(weight.narrow(0, 0, min(256, weight.shape[0])).array())
