"""A quantised layer has more error than its format explains, or the steps of an activation clip it."""

from msprobe_core.compare.locate.site import Site
from msprobe_core.compare.predict.quantised.bounds import QuantiserObjection, clipping
from msprobe_core.compare.rules.case import Case, Reason


def quantiser(case: Case) -> Reason | None:
    value, quantisation = case.value, case.quantisation
    for objection in case.objections.get(case.site.call, ()):
        if isinstance(objection, QuantiserObjection):
            return Reason(objection.message, {"fault": objection.kind})
    if value.phase != "forward" or value.target is None or value.golden is None or quantisation is None:
        return None
    high, low = (number or 0.0 for number in value.golden.statistics[:2])
    steps, maker = quantisation.steps_of(value.target), quantisation.maker_of_steps(value.target)
    if steps is None or maker is None or not steps.cuts(low, high) or not value.is_beyond_bound:
        return None
    return Reason(clipping("output", steps, low, high, value.error), {"fault": "clipped_activations"}, Site.of(maker))
