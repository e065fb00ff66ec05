"""A weight moves in another way than its gradients explain."""

import math

from msprobe_core.compare.blame.deviations import Deviation
from msprobe_core.compare.blame.weights import Step
from msprobe_core.compare.rules.case import Reason
from msprobe_core.compare.rules.update.case import UpdateCase

_NEGLIGIBLE = 0.01  # of the other run's movement


def weight_update(case: UpdateCase) -> Reason | None:
    deviation, weight, ratio = case.deviation, case.deviation.weight, case.deviation.ratio
    how = _how(deviation)
    evidence = {"factor": ratio} if ratio < math.inf else {}
    if not weight.is_trained and weight.after is not None:
        return Reason(
            f"code after this step's last call of the layer, and before the next step, moves {case.what} {how}",
            evidence,
        )
    if not weight.is_trained:
        return Reason(
            f"this step moves {case.what} {how}: look at the layer's mode, its momentum, and how often it runs",
            evidence,
        )
    if deviation.stage == "between" and weight.after is not None:
        return Reason(f"code after the optimizer's step, and before the next step, moves {case.what} {how}", evidence)
    update, advice = _update_and_advice(weight.step if deviation.stage == "update" else None)
    advice = "; ".join(case.hints) or advice
    return Reason(f"{update} moves {case.what} {how}, and the recorded gradients do not explain it: {advice}", evidence)


def _how(deviation: Deviation) -> str:
    if deviation.is_broken:
        return "to NaN or Inf in one run only"
    if deviation.ratio < _NEGLIGIBLE:
        return "not at all here"
    if deviation.ratio > 1 / _NEGLIGIBLE:
        return "only here"
    if deviation.is_stretched:
        return f"{deviation.ratio:.3g} times as far as in the golden run"
    return "in another direction than in the golden run"


def _update_and_advice(step: Step | None) -> tuple[str, str]:
    if step is None:
        return (
            "the update after this step",
            "look at the optimizer, and at the zeroing, reduction and clipping of gradients",
        )
    where = {(True, False): "here", (False, True): "in the golden run"}.get(step.other_code, "in both runs")
    if not step.is_observed:
        return "the update", f"it is compiled or written by hand {where}, so look at its rate and its formula"
    if any(step.other_code):
        return "the update", f"code outside the optimizer's step also changes the weights {where}"
    if step.state is not None:
        return "the optimizer's step", "neither do its settings and its state, so look at its formula and its kernel"
    return (
        "the optimizer's step",
        "its settings agree too, so look at the optimizer's state, such as its moments, and at its kernel",
    )
