"""Of one step's candidates on all ranks, keep those that no other rank explains."""

from collections import defaultdict
from collections.abc import Mapping

from msprobe_core.compare.align.exchanges import Exchange
from msprobe_core.compare.combine.findings import Candidate, Findings

_DELIVERED_GAIN = 10.0  # a sum over ranks may cancel, and the contributions' errors are estimates
_PROGRESS_DIGITS = 3  # ranks that differ by a few calls are at the same place of their step


def own_candidates(ranks: list[Findings]) -> list[Candidate]:
    """The earliest first."""
    sent: dict[Exchange, float] = defaultdict(float)
    for findings in ranks:
        for exchange, error in findings.sent.items():
            sent[exchange] = max(sent[exchange], error)
    candidates = [candidate for findings in ranks for candidate in findings.candidates]
    at_fault = {candidate.cause.rank for candidate in candidates if candidate.exchange is None}
    own = [candidate for candidate in candidates if not _is_delivered(candidate, sent, at_fault)]
    if len(ranks) == 1:
        return own
    own = _not_received(own, ranks) or own
    if any(candidate.cause.phase != "optimizer" and not candidate.drifted for candidate in own):
        # Every rank's optimizer receives the wrong gradients, through a reduction that may not be recorded.
        own = [candidate for candidate in own if candidate.certain or candidate.cause.phase != "optimizer"]
    return sorted(own, key=_order)


def _is_delivered(candidate: Candidate, sent: Mapping[Exchange, float], at_fault: set[int]) -> bool:
    """Whether it is the result of a communication to which a rank has contributed its error."""
    if candidate.exchange is None:
        return False
    error = sent.get(candidate.exchange, 0.0)
    return bool(error and at_fault - {candidate.cause.rank}) or candidate.cause.output_error <= _DELIVERED_GAIN * error


def _not_received(candidates: list[Candidate], ranks: list[Findings]) -> list[Candidate]:
    """A tensor that another rank's cause has made wrong came from there, even if no record shows how."""
    spoilt = {findings.part.rank: findings.spoilt for findings in ranks}
    anywhere = set().union(*spoilt.values())
    return [
        candidate
        for candidate in candidates
        if candidate.certain or candidate.content not in anywhere or candidate.content in spoilt[candidate.cause.rank]
    ]


def _order(candidate: Candidate) -> tuple[bool, float, float]:
    return candidate.exchange is not None, round(candidate.progress, _PROGRESS_DIGITS), -candidate.cause.output_error
