"""Check a case's label against what its runs computed, and a verdict against the label."""

from benchmarks.layouts.results import true_error

ROUNDING = {"float32": 1e-3, "bfloat16": 0.25}
"""The largest error of a healthy pair. An update is a small difference of weights, so it shows their rounding."""


def mislabelled(case, target, golden):
    """Why the losses, updates and logits contradict the case; empty if they bear it out."""
    error = true_error(target, golden)
    rounding = max(ROUNDING["bfloat16" if "autocast" in run else run.get("dtype", "float32")] for run in case.runs)
    rounding = min(rounding, getattr(case.runs[0].program, "LARGEST_ROUNDING", rounding))
    return "" if (error < rounding) == (case.rule is None) else f"the true error is {error:.1e}"


def miss(case, result):
    """Why the verdict is wrong for the case; empty if it is right."""
    if not result.causes:
        right = case.rule is None and result.verdict in ("identical", "close")
        return "" if right else f"{result.verdict}: {result.details.notes}"
    first = result.causes[0]
    right = (
        case.rule in ("", first.rule)
        and (case.module is None or first.module in case.module.split("|"))
        and case.rank in (None, first.rank)
        and case.position in (None, first.evidence.get("position"))
        and case.at_fault in (None, first.evidence.get("at_fault"))
    )
    return "" if right else f"{first.rule} in {first.module or 'the root'} on rank {first.rank}: {first.message}"
