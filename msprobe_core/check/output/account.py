"""The account of an operator check: each call is judged, or excused for a named reason, or else is a doubt."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msprobe_core.account import Doubt, is_clear, outcome_of
from msprobe_core.check.calls.cases import Excuse
from msprobe_core.check.output.result_files import ResultRow
from msprobe_core.io.phrases import first_of

_MOST_NAMED = 3


def failures(rows: Mapping[str, ResultRow]) -> list[str]:
    return [name for name, row in rows.items() if "error" in row[:2]]


def left_out(rows: Mapping[str, ResultRow]) -> dict[str, list[str]]:
    """By reason, the calls that did not fail and were not judged in full. The commonest reason comes first."""
    by_reason = defaultdict(list)
    for name, row in rows.items():
        if "error" not in row[:2] and (row.message or "SKIP" in row[:2]):
            by_reason[row.message.partition(" (")[0] or "no reason was noted"].append(name)
    return dict(sorted(by_reason.items(), key=lambda item: -len(item[1])))


def is_excused(reason: str) -> bool:
    """A result file holds only the text of a reason, and a check may resume from that file."""
    return reason.removeprefix("backward not judged: ") in [excuse.value for excuse in Excuse]


def doubts_of(rows: Mapping[str, ResultRow]) -> list[Doubt]:
    doubts = []
    for reason, names in left_out(rows).items():
        if not is_excused(reason):
            doubts.append(Doubt("not_judged", f"{first_of(names, _MOST_NAMED)}: {reason}"))
    if not doubts and all(row.forward == "SKIP" for row in rows.values()):
        doubts.append(Doubt("nothing_judged", "no call was judged"))
    return doubts


def is_all_clear(rows: Mapping[str, ResultRow], doubts: Sequence[Doubt] = ()) -> bool:
    """`doubts` are those that concern no single call."""
    return is_clear(outcome_of(failures(rows), [*doubts, *doubts_of(rows)], differs=True))
