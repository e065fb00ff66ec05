"""How far the results of one step have changed, each on its own. This is what `max_error` limits."""

import math
from collections.abc import Iterator

from msprobe_core.compare.blame.weights import path_of
from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.rules.setup.removed_dropout import DropoutObjection
from msprobe_core.compare.verdict import Change, Part

ISOLATED = "an isolated run ends in the golden results, and not in its own"


def note_changes(part: Part, diagnosis: Diagnosis, update_departs: bool) -> None:
    results = list(_results(diagnosis))
    part.unmeasured = next(_unmeasured(diagnosis, results, update_departs), "")
    if not diagnosis.target.header.isolated:
        for value in results:
            if not value.difference.relation:
                part.note_change(Change(_name_of(diagnosis, value), value.error))


def _name_of(diagnosis: Diagnosis, result: Observation) -> str:
    if (weight := diagnosis.graph.weight_gradients.get(result)) is not None:
        return f"the gradient of {path_of(weight)}"
    return result.leaf.row


def _results(diagnosis: Diagnosis) -> Iterator[Observation]:
    graph = diagnosis.graph
    gradients = {value: value.golden.norm if value.golden else 0.0 for value in graph.weight_gradients}
    negligible = diagnosis.precision.roundoff * math.hypot(*gradients.values())
    for value in {**diagnosis.results, **gradients}:
        # A gradient that is zero in theory, as that of a key's bias, is all rounding error.
        is_noise = value in gradients and not value.is_suspect and value.error * gradients[value] <= negligible
        is_of_update = value.call in graph.update_ops or value.call.region
        if not (is_noise and not value.difference.relation) and not is_of_update and value.leaf.size != 0:
            yield value


def _unmeasured(diagnosis: Diagnosis, results: list[Observation], update_departs: bool) -> Iterator[str]:
    """Each reason why a difference may have an effect that the errors of the results do not show."""
    if any(isinstance(found, DropoutObjection) for own in diagnosis.objections.values() for found in own):
        yield "dropout differs, and was switched off for the recording"
    if update_departs:
        yield "the optimizer's step differs"
    if diagnosis.target.header.isolated:
        yield ISOLATED
    for value in results:
        if value.difference.relation:
            yield f"{value.leaf.row} could not be compared element by element"
        elif value.difference.method == "statistics" and value.leaf.is_tensor and value.leaf.size != 1:
            yield f"only the statistics of {value.leaf.row} could be compared"
    if all(side.has_backward for side in diagnosis.pairing.sides):
        for calls in diagnosis.pairing.unpaired:
            yield from (f"{call.name} has no partner" for call in calls if call.kind == "parameters_grad")
