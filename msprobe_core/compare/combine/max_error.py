"""Hold the results to the change that the user accepts. That excuses causes, and never a doubt about coverage."""

from msprobe_core.account import Doubt
from msprobe_core.compare.combine.outcomes import BEYOND_BOUND
from msprobe_core.compare.verdict import Tolerance, Verdict
from msprobe_core.io.phrases import counted


def apply_max_error(verdict: Verdict, max_error: float) -> None:
    """Call it when all causes and doubts are known, before the outcome is derived."""
    changes = [part.largest_change for part in verdict.parts if part.largest_change is not None]
    largest = max(changes, key=lambda change: change.error, default=None)
    verdict.tolerance = tolerance = Tolerance(max_error, largest)
    limit, measured = f"max_error is {max_error:g}", "no result has changed"
    if largest is not None and largest.error:
        measured = f"the largest change is {largest.error:.1e}, in {largest.result}"
    needs_excuse = verdict.causes or any(doubt.reason == BEYOND_BOUND for doubt in verdict.doubts)

    if largest is not None and largest.error > max_error:
        if needs_excuse:
            verdict.notes.insert(0, f"{limit} and is exceeded: {measured}")
        else:
            message = f"{limit} and is exceeded, although no call is beyond rounding: {measured}"
            verdict.doubts.append(Doubt("beyond_max_error", message, "see layers.csv for where the error grows"))
    elif obstacle := _obstacle(verdict):
        verdict.notes.insert(0, f"{limit} and excuses nothing, because {obstacle}")
    else:
        tolerance.was_needed = bool(needs_excuse)
        tolerance.accepted, verdict.causes, verdict.complete = verdict.causes, [], None
        verdict.doubts = []
        for part in verdict.parts:
            part.differs |= tolerance.was_needed
        verdict.notes.insert(0, f"{limit}, and {measured}{_accepted(tolerance)}")


def _obstacle(verdict: Verdict) -> str:
    """Why small changes in the results do not show that the differences are harmless; empty if they do."""
    if any(doubt.reason != BEYOND_BOUND for doubt in verdict.doubts):
        return "not everything was compared"
    if any(cause.phase == "optimizer" for cause in verdict.causes):
        return "the optimizer's step differs"
    for part in verdict.parts:
        if part.unmeasured or part.largest_change is None:
            return part.unmeasured or "no result was measured"
    return ""


def _accepted(tolerance: Tolerance) -> str:
    if not tolerance.accepted:
        return ""
    first = tolerance.accepted[0]
    return (
        f". That accepts {counted(len(tolerance.accepted), 'cause')}, the first in {first.module or 'the root'}:"
        f" {first.message}"
    )
