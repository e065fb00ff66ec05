"""The error of each token, or other row, of a tensor, as its row sketches show it."""

from typing import TYPE_CHECKING, cast

import msgspec
import numpy as np

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.measure.row_map import ABSENT, departure_threshold, errors_by_row
from msprobe_core.compare.pair.run import INPUTS
from msprobe_core.dump.records import Leaf
from msprobe_core.numerics.dtypes import Array, is_float
from msprobe_core.report.html.heat_map import Blocks, blocks_of
from msprobe_core.report.html.run_data import rounded

if TYPE_CHECKING:
    from msprobe_core.compare.combine.aligned import AlignedDiagnosis

_LARGEST_SKETCHED = 1 << 25  # elements; a saved tensor that has no sketch is sketched in memory


class Departures(msgspec.Struct):
    """The rows of a blamed tensor that stand out from the error going in."""

    count: int
    first: int
    """The flat index of the earliest position among them."""
    threshold: float


class RowErrors(msgspec.Struct):
    tensor: str
    are_tokens: bool
    shape: list[int]
    rows: int
    """How many were compared."""
    blocks: Blocks
    errors: list[float]
    """Of each block's worst row."""
    departures: Departures | None = None


def row_errors(
    diagnosis: Diagnosis, value: Observation, most: tuple[int, int], blamed: Observation | None = None
) -> RowErrors | None:
    """None unless the tensor has sketches of several rows. Its rows are held to the error going into `blamed`."""
    if not (value.target and value.golden and value.leaf.is_float) or value.difference.relation:
        return None
    leaf, other = diagnosis.target.with_sketch(value.target), diagnosis.golden.with_sketch(value.golden)
    if not (_shows_rows(leaf) and _shows_rows(other)):
        return None
    padding_differs = bool(value.difference.rows and value.difference.rows.padding_differs)
    errors = errors_by_row(diagnosis.target, leaf, diagnosis.golden, other, scale_of(diagnosis, value), padding_differs)
    if errors is None:
        return None
    tokens = None if value.of_weight or value.role == "weight" else _by_token(diagnosis, leaf, errors)
    errors = errors if tokens is None else tokens
    matrix = errors.reshape(-1, errors.shape[-1])
    blocks = blocks_of(matrix, most)
    shown = rounded(matrix.ravel()[blocks.at], 2 if blamed is None else 6).tolist()
    found = RowErrors(leaf.row, tokens is not None, list(errors.shape), int((errors >= 0).sum()), blocks, shown)
    if blamed is not None:
        threshold = departure_threshold(errors, blamed.inherited, leaf, other)
        departs = matrix >= threshold
        column, row = divmod(int(departs.T.argmax()), len(matrix))
        found.departures = Departures(int(departs.sum()), row * matrix.shape[1] + column, threshold)
    return found


def _shows_rows(leaf: Leaf) -> bool:
    """The rows' sizes alone would understate their errors."""
    is_too_large = leaf.tensor.sketch is None and bool(leaf.data_name) and leaf.size > _LARGEST_SKETCHED
    return leaf.tensor.row_sizes is None and not is_too_large


def scale_of(diagnosis: Diagnosis, value: Observation) -> float:
    """The loss scale that the target's tensor carries."""
    return diagnosis.graph.loss_scale if value.phase == "backward" and value.role != "recomputed" else 1.0


def _by_token(diagnosis: Diagnosis, leaf: Leaf, errors: Array) -> Array | None:
    """The errors by sequence and position; None unless the rows are known to be tokens."""
    if diagnosis.layout is not None:
        alignment = cast("AlignedDiagnosis", diagnosis).alignment
        tokens, merged = alignment.merger.tokens, alignment.merger.merged.get(leaf.origin)
        if merged is None or (held := merged.pair.tokens) is None or tokens.unit != "token":
            return None
        grid = np.full((tokens.sequence.max() + 1, tokens.position.max() + 1), ABSENT)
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
