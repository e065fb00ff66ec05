"""What the terminal and the page say of two long runs."""

import shlex

from msprobe_core.compare.verdict import TracedSteps, Verdict
from msprobe_core.report.causes import where

NEEDS_DUMPS = ("no_update", "unpaired_weights")
"""The reasons of doubts that only steps in full can settle."""


def headline(verdict: Verdict, steps: TracedSteps) -> str:
    if verdict.causes:
        cause = verdict.causes[0]
        if cause.module:
            return f"the runs diverge in {where(cause)}"
        return f"the runs diverge at step {cause.step} ({cause.phase}, rank {cause.rank})"
    if any(doubt.reason == "not_repeatable" for doubt in verdict.doubts):
        return "the golden program does not repeat itself, so the target cannot be compared with it"
    if verdict.verdict == "inconclusive":
        clean = f"up to step {steps.clean_until}" if steps.clean_until >= steps.first else "in what could be compared"
        return f"no difference was found {clean}, but a doubt remains"
    return "every step is the same" if verdict.verdict == "identical" else "no step differs by more than rounding"


def extent(verdict: Verdict, steps: TracedSteps) -> str:
    ranks = len(verdict.parts)
    return f"steps {steps.first} to {steps.last} of {ranks} rank{'s' if ranks > 1 else ''}"


def next_steps(verdict: Verdict, steps: TracedSteps) -> list[tuple[str, str]]:
    """The commands that go on from two traces, as labelled lines."""
    chosen = steps_to_record(verdict, steps)
    if not chosen or steps.scripts is None:
        return []
    if verdict.causes:
        purpose = "for the call and its line, record the step in full"
    elif chosen[0] != steps.first_difference:
        purpose = "to settle the doubt, record the step in full"
    else:
        purpose = "a small fault that is there from the start looks like rounding; to rule it out, record in full"
    rows = [("Next", f"{purpose}. Add the launcher, options and arguments that you traced with")]
    for run, script, offset in zip(("target", "golden"), steps.scripts, (0, steps.golden_offset)):
        rows.append(("", f"msprobe run --step {span(chosen, offset)} -o {run}_step {shlex.quote(script)}"))
    return [*rows, ("", "msprobe compare -tp target_step -gp golden_step")]


def steps_to_record(verdict: Verdict, steps: TracedSteps) -> range:
    """Of the target. Weights that were changed between two steps need both."""
    if verdict.causes:
        cause = verdict.causes[0]
        return range(max(cause.step - 1, steps.first) if cause.rule == "weight" else cause.step, cause.step + 1)
    if any(doubt.reason in NEEDS_DUMPS for doubt in verdict.doubts):
        return range(steps.first, steps.first + 1)
    for doubt in verdict.doubts:
        if doubt.reason in ("lasting_jump", "result_differs", "nonfinite") and doubt.step is not None:
            return range(doubt.step, doubt.step + 1)
    return range(0) if steps.first_difference is None else range(steps.first_difference, steps.first_difference + 1)


def span(steps: range, offset: int = 0) -> str:
    return f"{steps[0] + offset}-{steps[-1] + offset}" if len(steps) > 1 else str(steps[0] + offset)
