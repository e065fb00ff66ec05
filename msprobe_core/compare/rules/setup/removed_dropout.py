"""Dropout was switched off for the recording, and would have run at another rate, or in one run only."""

from dataclasses import dataclass, field

from msprobe_core.compare.comparators import Objection
from msprobe_core.compare.pair.dropout_rates import RateMismatch
from msprobe_core.compare.rules.case import Case, Reason

_MOST_SHOWN = 3


@dataclass(frozen=True)
class DropoutObjection(Objection):
    rates: list[list[float]] = field(default_factory=list)

    @classmethod
    def of(cls, mismatch: RateMismatch) -> "DropoutObjection":
        message = (
            f"dropout {_described(mismatch.ours)} here and {_described(mismatch.theirs)} in the golden run"
            " (it was switched off for the recording, so no value shows this)"
        )
        return cls(message, rates=[mismatch.ours, mismatch.theirs])


def removed_dropout(case: Case) -> Reason | None:
    for objection in case.objections.get(case.site.call, ()):
        if isinstance(objection, DropoutObjection):
            return Reason(objection.message, {"rates": objection.rates})
    return None


def _described(rates: list[float]) -> str:
    distinct = list(dict.fromkeys(rates))[:_MOST_SHOWN]
    return f"runs at rate {', '.join(f'{rate:g}' for rate in distinct)}" if rates else "does not run"
