"""Tell a gradient that was summed in half precision from one that is wrong.

Some kernels round the gradient of a norm or an embedding after each term, so over a long batch it may be far off.
Adding zeros is exact, though. With most of the arriving gradient set to zero, such a kernel is right again, and a
faulty one is not.
"""

import numpy as np

from msprobe_core.compare.combine.isolation import innermost, module_of
from msprobe_core.compare.pair.run import Side
from msprobe_core.compare.predict.precision import Rounding
from msprobe_core.dump.isolation import Boundary
from msprobe_core.experiment import passes
from msprobe_core.experiment.programs import Program
from msprobe_core.experiment.results.gradients import first_names, weight_names
from msprobe_core.numerics.dtypes import Array
from msprobe_core.ops.traits import Trait
from msprobe_core.record.isolation.arrays import arranged, relative_error
from msprobe_core.record.isolation.golden import GoldenRun, Match

_FEW = 16  # terms
_MIXING = Trait.PRODUCTS | Trait.NORMALISING | Trait.ATTENTION


def wrong_in_short_sums(
    programs: tuple[Program, Program], run: GoldenRun, boundaries: list[Boundary], rounding: Rounding, target: Side
) -> list[Boundary]:
    """Of the weights' gradients that only a long sum would explain, those that are as wrong in a short one."""

    def limit(boundary: Boundary) -> float:
        return rounding.bound(boundary.floor) + rounding.summation(_FEW)

    calls = {call.name: call for call in target.calls}
    replaced = {boundary.record for boundary in boundaries if boundary.kind == "output gradient"}
    suspects = []
    for boundary in boundaries:
        is_excused = limit(boundary) < boundary.error <= limit(boundary) + rounding.summation(boundary.terms)
        if boundary.terms > _FEW and is_excused and boundary.record in replaced and boundary.record in calls:
            ops = [op for op in calls[boundary.record].children if op.kind == "api" and target.traits(op) & _MIXING]
            if len(ops) < 2:  # a second such op would fill in the zeros before they reach the weight
                suspects.append(boundary)
    if not suspects:
        return []
    kept = {module_of(boundary.record): _FEW / boundary.terms for boundary in suspects}
    gradients = [boundary for boundary in boundaries if boundary.is_gradient]
    shares = {boundary.golden_row: kept.get(innermost(module_of(boundary.record), kept)) for boundary in gradients}
    names = list(zip(*map(weight_names, suspects)))
    ours = _gradients(programs[0], run, passes.target_matches(boundaries), shares, names[0])
    theirs = _gradients(programs[1], run, passes.golden_matches(boundaries), shares, names[1])
    return [
        boundary
        for boundary, values, golden in zip(suspects, ours, theirs)
        if values is not None and golden is not None
        if relative_error(values, arranged(golden, boundary.axes, values.shape))
        > max(limit(boundary), boundary.error / 2)
    ]


def _gradients(
    program: Program, run: GoldenRun, matches: dict[str, Match], shares: dict[str, float | None], names: tuple[str, ...]
) -> list[Array | None]:
    """Of the named weights, in an isolated pass in which only a share of each gradient's elements arrives."""

    def thinned(row: str, own: Array, golden: Array) -> Array:
        match = matches[row]
        if (share := shares.get(match.row)) is None:
            return golden
        is_kept = np.random.default_rng(0).random(run.leaves[match.row].shape, np.float32) < share
        return np.where(arranged(is_kept, match.axes, golden.shape), golden, np.zeros((), golden.dtype))

    first = first_names(program.model)
    wanted = [first.get(name, name) for name in names]
    found = passes.measure(program, run, matches, thinned, weights=wanted).results.gradients
    return [found.get(name) for name in wanted]
