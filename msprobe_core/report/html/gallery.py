"""Which tensors of a step get pictures: a cause's in full, and as many others as fit a budget."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import msgspec
import numpy as np

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.pair.estimate import is_masked
from msprobe_core.report.beyond_rounding import ObservedColumns
from msprobe_core.report.html.heat_map import LARGE, SMALL
from msprobe_core.report.html.pictures import ArrayPair, ElementLimit, Picture
from msprobe_core.report.html.row_errors import RowErrors, row_errors, scale_of
from msprobe_core.report.html.shell import pack

if TYPE_CHECKING:
    from msprobe_core.compare.combine.aligned import AlignedDiagnosis

# The budget of one step and rank, for the tensors that are not blamed.
_MOST_TENSORS = 200
_MOST_CELLS = 32_000
_MOST_READ = 1 << 24  # elements of saved tensors
_MOST_READ_INSIDE = 1 << 22  # of those, for tensors other than the model's outputs
_ELEMENT_GAIN = 4.0  # one element among millions is this many times as far off as a tensor's bound allows for all
_LOOSEST_SHARE = 0.5


class TensorPictures(msgspec.Struct):
    tensor: str
    rows: RowErrors | None = None
    elements: Picture | None = None
    rows_are_later: bool = False
    """Whether the tensor has no sketch, so that one which is computed from it stands in."""
    lacking: str = ""
    """Why its elements are not shown."""


def cause_pictures(diagnosis: Diagnosis, blamed: Observation) -> bytes:
    found = TensorPictures(blamed.leaf.row)
    for value in _stand_ins(diagnosis, blamed):
        if found.rows is None:
            found.rows, found.rows_are_later = row_errors(diagnosis, value, LARGE, blamed), value is not blamed
    arrays = _arrays(diagnosis, blamed)
    if isinstance(arrays, str):
        found.lacking = arrays
    else:
        share = min(_ELEMENT_GAIN * blamed.tolerated, _LOOSEST_SHARE) if blamed.leaf.is_float else 0.0
        found.elements = arrays.picture(ElementLimit(share, share * arrays.typical_size()))
        found.lacking = "" if found.elements else "they are all equal"
    return pack(found)


def step_pictures(observed: ObservedColumns) -> bytes:
    """By the place of their observation: the model's outputs, then the tensors that add most error."""
    diagnosis, values = observed.diagnosis, observed.diagnosis.observations
    models = (call for call in diagnosis.pairing.target.children.get(None, ()) if call.kind == "module")
    outputs = {diagnosis.observation(leaf) for call in models for leaf in call.tensors("output")}
    added = observed.errors - [value.inherited for value in values]
    are_later = np.array([value.phase != "forward" for value in values], bool)
    order = np.lexsort((-added, are_later, np.array([value not in outputs for value in values], bool)))
    tensors: dict[int, TensorPictures] = {}
    output, cells, unread = None, 0, _MOST_READ
    for place in order[observed.errors[order] != 0].tolist():
        if len(tensors) >= _MOST_TENSORS or cells >= _MOST_CELLS:
            break
        value = values[place]
        leaf = diagnosis.target.with_sketch(value.leaf)
        if value not in outputs:
            unread = min(unread, _MOST_READ_INSIDE)
        is_readable = bool(leaf.data_name) and 1 < leaf.size <= unread
        is_too_costly = bool(leaf.data_name) and not is_readable and leaf.tensor.sketch is None
        if value.is_hidden or is_too_costly or not diagnosis.target.has_sketch(leaf):
            continue
        most = LARGE if value in outputs else SMALL
        found = TensorPictures(leaf.row, row_errors(diagnosis, value, most))
        if is_readable and isinstance(arrays := _arrays(diagnosis, value), ArrayPair):
            found.elements, unread = arrays.picture(most=most), unread - leaf.size
        if drawn := [picture for picture in (found.rows, found.elements) if picture]:
            tensors[place] = found
            cells += sum(len(picture.blocks.at) for picture in drawn)
            output = place if output is None and value in outputs else output
    return pack({"tensors": tensors, "output": output, "logProbs": _log_probs(diagnosis)})


def _stand_ins(diagnosis: Diagnosis, blamed: Observation) -> Iterator[Observation]:
    """The blamed tensor, then what the modules around it give, where that differs by more than it would anyway."""
    if not (blamed.target and blamed.golden and blamed.leaf.is_float) or blamed.difference.relation:
        return
    yield blamed
    for call in (blamed.call, *blamed.call.ancestors()):
        for record in call.backward if blamed.phase == "backward" else [call]:
            for value in filter(None, map(diagnosis.observation, record.tensors("output"))):
                if not value.is_hidden and value.error > blamed.inherited:
                    yield value


def _arrays(diagnosis: Diagnosis, value: Observation) -> ArrayPair | str:
    """Both saved tensors, or why there are none to subtract."""
    if not (value.target and value.golden):
        return "only one run has this tensor"
    ours, theirs = diagnosis.target.with_sketch(value.target), diagnosis.golden.with_sketch(value.golden)
    if [size for size in ours.shape if size != 1] != [size for size in theirs.shape if size != 1] or not ours.size:
        return f"its shape is {ours.shape} here and {theirs.shape} in the golden run"
    if diagnosis.layout is not None:
        return "runs of different shape are assembled from their row sketches"
    if not (ours.data_name and theirs.data_name):
        return "it needs the saved tensors of the task tensor"
    if (arrays := diagnosis.ruler.load(ours, theirs)) is None:
        return "a tensor file cannot be read"
    return ArrayPair(*arrays, scale_of(diagnosis, value), is_masked(ours) and is_masked(theirs))


def _log_probs(diagnosis: Diagnosis) -> Picture | None:
    """By sequence and position. A token that was not compared is NaN in both runs."""
    found = cast("AlignedDiagnosis", diagnosis).alignment.log_probs if diagnosis.layout else None
    if found is None or found.result is None:
        return None
    sequences, positions = found.tokens.sequence, found.tokens.position
    grids = np.full((2, sequences.max() + 1, max(positions.max() + 1, 2)), np.nan)
    grids[:, sequences[found.compared], positions[found.compared]] = found.pairs
    return ArrayPair(grids[0], grids[1]).picture(ElementLimit(0.0, found.result.bound))
