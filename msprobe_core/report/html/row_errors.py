"""The error of each token, or other row, of a blamed tensor, as its row sketches show it."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import msgspec
import numpy as np

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.measure.rows import Padding
from msprobe_core.compare.pair.run import INPUTS
from msprobe_core.dump.records import Leaf
from msprobe_core.numerics.dtypes import Array, is_float
from msprobe_core.numerics.row_sketch import RESOLUTION
from msprobe_core.report.html.heat_map import HeatMap, axes_title, heat_map, index_of
from msprobe_core.report.html.pictures import LARGEST_DRAWN
from msprobe_core.report.html.wording import error_text

if TYPE_CHECKING:
    from msprobe_core.compare.combine.aligned import AlignedDiagnosis

_ABSENT = -1.0
_STANDS_OUT = 4.0  # times the noise; the estimate for one row scatters by about half of that


class RowErrors(msgspec.Struct):
    tensor: str
    is_later: bool
    """Whether the blamed tensor has no sketch, so that this one, which is computed from it, stands in."""
    unit: str
    """`token` or `row`."""
    heat: HeatMap
    """Shaded on a log scale from `palest` to `worst`."""
    palest: float
    worst: float
    rows: int
    departing: int
    first: str
    """The earliest that departs; empty if none stands out from the noise."""


def row_errors(diagnosis: Diagnosis, blamed: Observation) -> RowErrors | None:
    """None unless the tensor, or the output of a module around it, has sketches of several rows."""
    scale = diagnosis.graph.loss_scale if blamed.phase == "backward" else 1.0
    for leaf, other, value in _candidates(diagnosis, blamed):
        if any(either.tensor.sketch is None and either.size > LARGEST_DRAWN for either in (leaf, other)):
            continue
        if leaf.tensor.row_sizes is not None or other.tensor.row_sizes is not None:
            continue
        ours, theirs = diagnosis.target.sketch(leaf), diagnosis.golden.sketch(other)
        if ours is None or theirs is None or (ours.rows, ours.width) != (theirs.rows, theirs.width) or ours.rows < 2:
            continue
        ours, theirs = ours * (1 / scale), theirs.reshape(*ours.shape)
        sizes = np.maximum(ours.norms, theirs.norms)
        # A row that is small by chance is held against the typical one.
        errors = ours.distances(theirs) / np.maximum(sizes, np.median(sizes) or sizes.mean() or 1.0)
        if value.difference.rows and value.difference.rows.padding_differs:
            valid = Padding(diagnosis.target).of(leaf)
            if valid is not None and valid.size == errors.size:
                errors = np.where(valid.reshape(errors.shape), errors, _ABSENT)
        if 0 < errors.max() < math.inf:
            tokens = None if value.of_weight or value.role == "weight" else _by_token(diagnosis, leaf, errors)
            noise = max(blamed.inherited, diagnosis.precision.roundoff, RESOLUTION)
            return _drawn(
                leaf.row, value is not blamed, errors if tokens is None else tokens, tokens is not None, noise
            )
    return None


def _candidates(diagnosis: Diagnosis, blamed: Observation) -> Iterator[tuple[Leaf, Leaf, Observation]]:
    """The blamed tensor, then what the modules around it give, where that differs by more than it would anyway."""
    if not (blamed.target and blamed.golden and blamed.leaf.is_float) or blamed.difference.relation:
        return
    yield blamed.target, blamed.golden, blamed
    for call in (blamed.call, *blamed.call.ancestors()):
        for record in call.backward if blamed.phase == "backward" else [call]:
            if record not in diagnosis.pairing.partner:
                continue
            for leaf, other in diagnosis.pairing.leaves(record):
                value = diagnosis.observation(leaf)
                if value and leaf.section == "output" and not value.is_hidden and value.error > blamed.inherited:
                    yield leaf, other, value


def _by_token(diagnosis: Diagnosis, leaf: Leaf, errors: Array) -> Array | None:
    """The errors by sequence and position; None unless the rows are known to be tokens."""
    if diagnosis.layout is not None:
        alignment = cast("AlignedDiagnosis", diagnosis).alignment
        tokens, merged = alignment.merger.tokens, alignment.merged_at(leaf.row)
        if merged is None or (held := merged.pair.tokens) is None or tokens.unit != "token":
            return None
        grid = np.full((tokens.sequence.max() + 1, tokens.position.max() + 1), _ABSENT)
        np.maximum.at(grid, (tokens.sequence[held], tokens.position[held]), errors.ravel())
        return grid
    call = leaf.call.forward or leaf.call
    given = (call.ancestors() or [call])[-1].tensors(*INPUTS)
    if not given or len(given[0].shape) != 2 or is_float(given[0].dtype):
        return None
    sequences, positions = given[0].shape
    if errors.shape in ((sequences, positions), (sequences * positions,)):
        return errors.reshape(sequences, positions)
    return errors.T if errors.shape == (positions, sequences) else None


def _drawn(tensor: str, is_later: bool, errors: Array, are_tokens: bool, noise: float) -> RowErrors:
    shape, worst = errors.shape, float(errors.max())
    matrix = errors.reshape(-1, shape[-1])
    # A row departs if, on a log scale, it is nearer to the worst one than to the noise.
    threshold = math.sqrt(noise * worst)
    departs = (matrix >= threshold) & (worst > _STANDS_OUT * noise)
    palest = min(threshold, worst) / 2
    shades = np.where(matrix < 0, _ABSENT, np.log(np.maximum(matrix / palest, 1.0)) / math.log(worst / palest))

    def place(row: int, column: int) -> str:
        if are_tokens:
            return f"position {column} of sequence {row}"
        return f"row {index_of(row * shape[-1] + column, shape)}"

    heat = heat_map(
        shades,
        ("sequence", "position") if are_tokens else (axes_title(len(shape) - 1), f"axis {len(shape) - 1}"),
        lambda row: ", ".join(map(str, index_of(row, shape[:-1]))),
        lambda row, column: f"{place(row, column)}: error {error_text(matrix[row, column])}",
    )
    column, row = divmod(int(departs.T.argmax()), len(matrix))
    return RowErrors(
        tensor=tensor,
        is_later=is_later,
        unit="token" if are_tokens else "row",
        heat=heat,
        palest=palest,
        worst=worst,
        rows=int((matrix >= 0).sum()),
        departing=int(departs.sum()),
        first=place(row, column) if departs.any() else "",
    )
