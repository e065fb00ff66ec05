"""The errors of the results as the reader is told them. No verdict rests on these."""

import math
from collections.abc import Sequence

from msprobe_core.compare.blame.deviations import Deviation
from msprobe_core.compare.blame.weights import ComparedWeight
from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.pair.ends import last_values
from msprobe_core.compare.predict.rounding import result_bound
from msprobe_core.compare.verdict import Result


def stated_results(
    diagnosis: Diagnosis, weights: Sequence[ComparedWeight], deviations: Sequence[Deviation]
) -> dict[str, Result]:
    """Results of other shapes have no error. Gradients that go wrong after the backward pass have their later one."""
    unmeasured = {kind for value, kind in diagnosis.results.items() if value.has_other_shape} & {"outputs", "loss"}
    results = {kind: result for kind, result in diagnosis.errors.items() if kind not in unmeasured}
    if unmeasured and "loss" not in results and (loss := _final_loss(diagnosis)):
        results["loss"] = loss
    if "gradients" in results and any(deviation.stage == "gradient" for deviation in deviations):
        computed = results["gradients"]
        results["gradients"] = Result(max(computed.error, _received_error(weights)), computed.bound)
    return results


def _final_loss(diagnosis: Diagnosis) -> Result | None:
    """Where each run differentiates a single number, whichever calls make it."""
    sides, precision = diagnosis.pairing.sides, diagnosis.precision
    if not all(side.has_backward and not side.dump.header.loss_scale for side in sides):
        return None
    ours, theirs = map(last_values, sides)
    if not all([leaf.size for leaf in ends] == [1] for ends in (ours, theirs)):
        return None
    (difference,) = diagnosis.ruler.measure_all([(ours[0], theirs[0], 1.0)])
    bound = 0.0 if diagnosis.exact else result_bound(precision.roundoff) + precision.weight_drift
    return None if difference.relation else Result(difference.error, bound)


def _received_error(weights: Sequence[ComparedWeight]) -> float:
    """That of all the gradients which the optimizers receive, as one vector."""
    steps = [
        step
        for weight in weights
        if (step := weight.step) and step.is_observed and (weight.before.has_same_layout or not all(step.norms))
    ]
    sized = [(max(step.norms), step.error) for step in steps if math.isfinite(sum(step.norms) + step.error)]
    total = math.hypot(*(norm for norm, _ in sized)) or 1.0
    return math.hypot(*(norm * error for norm, error in sized)) / total
