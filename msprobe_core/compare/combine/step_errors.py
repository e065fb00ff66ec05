"""The errors of one step of training that later steps are judged against. They cross process boundaries."""

import math
from typing import NamedTuple

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.graph.nodes import Observation, Phase
from msprobe_core.compare.predict.constants import FEW_ELEMENTS
from msprobe_core.compare.predict.directions import direction_of
from msprobe_core.compare.predict.rounding import result_bound
from msprobe_core.compare.verdict import Cause


class BoundaryError(NamedTuple):
    """That of a value or a gradient which goes into a module or comes out of one."""

    error: float
    factor: float
    """How far the two norms are apart. For a gradient or a few numbers, where that is mere chance, it is 0."""
    inherited: float
    phase: Phase
    module: str
    """The one whose code made the value."""
    record: str
    golden_record: str
    source: str
    golden_source: str

    def cause(self, row: str, what: str, size: float, usual: float) -> Cause:
        """For a value of which `what` has jumped to `size` from the `usual` one."""
        return Cause(
            phase=self.phase,
            module=self.module,
            record=self.record,
            golden_record=self.golden_record,
            source=self.source,
            golden_source=self.golden_source,
            input_error=self.inherited,
            output_error=self.error,
            row=row,
            message=f"{what} jumps here to {size:.1e}, from at most {usual:.1e} in the steps before, and the"
            " last update does not explain it",
            rule="sudden_error",
            evidence={"size": size, "usual": usual},
        )


class StepErrors(NamedTuple):
    rounding: float
    typical_drift: float
    """That of the median matrix, as the step begins."""
    largest_drift: float
    usual_drift: float
    """What a few updates explain."""
    output_bound: float
    """What rounding would explain of the outputs if the weights had not drifted; infinite after a tie."""
    boundaries: dict[str, BoundaryError]
    """By row, in the order of the run."""


def step_errors(diagnosis: Diagnosis, with_boundaries: bool) -> StepErrors:
    precision = diagnosis.precision
    forward = [value for value in diagnosis.observations if value.phase == "forward"]
    has_ties = any(value.is_tie for value in forward) or any(
        getattr(node, "rerouted", 0) for node in diagnosis.graph.nodes
    )
    magnified = max((value.magnified for value in forward if value in diagnosis.results), default=0.0)
    bound = math.inf if has_ties else result_bound(precision.roundoff, magnified)
    boundaries = _boundaries(diagnosis) if with_boundaries and diagnosis.pairing.target.has_backward else {}
    drift = precision.drift
    return StepErrors(precision.rounding, drift.typical, drift.largest, drift.usual, bound, boundaries)


def _boundaries(diagnosis: Diagnosis) -> dict[str, BoundaryError]:
    modules = (call for call in diagnosis.pairing.target.calls if call.kind == "module")
    records = (record for call in modules for record in (call, *call.backward))
    at_modules = {diagnosis.observation(leaf) for record in records for leaf in record.leaves}
    found = {}
    for value in diagnosis.observations:
        is_computed = value.role in ("output", "passed") and value.leaf.is_float and not value.is_hidden
        if is_computed and value.golden and value in at_modules:
            call, other = value.call, value.golden.call
            place = value.scope.module if value.scope else "", call.name, other.name, call.source, other.source
            found[value.leaf.row] = BoundaryError(value.error, _factor(value), value.inherited, value.phase, *place)
    return found


def _factor(value: Observation) -> float:
    is_telling = value.error and value.phase == "forward" and value.leaf.size >= FEW_ELEMENTS
    return direction_of(value, 1.0).factor if is_telling else 0.0
