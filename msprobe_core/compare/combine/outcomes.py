"""The last step of a comparison: derive the outcome of the whole, and of each step and rank, from the account."""

from msprobe_core.account import outcome_of
from msprobe_core.compare.verdict import Verdict

BEYOND_BOUND = "beyond_bound"
GIVE_A_REFERENCE = "give a golden run in higher precision as --reference"
"""The reason of a doubt about a result that differs with no call to blame. A cause explains it."""
_EXPLAINED_BY_A_CAUSE = (BEYOND_BOUND, "unpaired_gradients")


def derive_outcomes(verdict: Verdict) -> None:
    """Call it once, when no stage has anything to add. It puts the doubts before the notes."""
    if verdict.causes:
        verdict.doubts = [doubt for doubt in verdict.doubts if doubt.reason not in _EXPLAINED_BY_A_CAUSE]
    blamed = {verdict.part_of(cause) for cause in verdict.causes}
    doubted = {(doubt.step, doubt.rank) for doubt in verdict.doubts}
    first_step = min((step for step, _ in blamed), default=0)
    for part in verdict.parts:
        place = part.step, part.rank
        doubts = doubted & {place}
        inherits = part.step > first_step and part.differs and not doubts
        is_affected = place in blamed or part.departs or inherits
        part.verdict = outcome_of(verdict.causes if is_affected else (), doubts, part.differs)
    verdict.verdict = outcome_of(verdict.causes, verdict.doubts, any(part.differs for part in verdict.parts))
    verdict.notes[:0] = verdict.doubt_sentences()
