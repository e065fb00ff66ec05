"""What the optimizer keeps from earlier steps differs, as after a resume that did not load it."""

from msprobe_core.compare.rules.case import Reason
from msprobe_core.compare.rules.update.case import UpdateCase

_STATE_GAIN = 5.0  # a state explains an update whose error is at most this many times its own


def optimizer_state(case: UpdateCase) -> Reason | None:
    deviation, step = case.deviation, case.deviation.weight.step
    if deviation.stage not in ("state", "update") or step is None or step.state is None:
        return None
    name, error, (ours, theirs) = step.state
    if not error or error * _STATE_GAIN < min(deviation.error, 1.0):
        return None
    if not (ours and theirs):
        how = f"is missing or zero {'in the golden run' if ours else 'here'}"
    elif name == "step":
        how = f"is {ours:g} here and {theirs:g} in the golden run"
    else:
        how = f"differs by {error:.1e}"
    message = f"before this step, the optimizer's {name} for {case.what} {how}: was its state loaded, or reset?"
    return Reason(message, {"state": name, "state_error": error})
