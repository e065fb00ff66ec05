"""The weights have moved apart in steps that were not compared."""

from msprobe_core.compare.rules.case import Reason
from msprobe_core.compare.rules.update.case import UpdateCase


def unrecorded_steps(case: UpdateCase) -> Reason | None:
    if case.gap is None:
        return None
    last, step = case.gap
    what, error = case.what.rstrip(","), case.deviation.error
    if last is None:
        message = (
            f"the cause lies before step {step}, the first that was compared: it begins with a difference of"
            f" {error:.1e} in {what}. Look at what was loaded, or record earlier steps"
        )
    else:
        message = (
            f"the cause lies between steps {last} and {step}, in steps that were not compared: over them, the"
            f" movement of {case.what} differs by {error:.1e}. Record steps {last}-{step}"
        )
    return Reason(message, {"after_step": last, "before_step": step})
