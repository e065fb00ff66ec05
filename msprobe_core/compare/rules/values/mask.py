"""Other positions are masked."""

from msprobe_core.compare.pair.estimate import is_masked
from msprobe_core.compare.rules.case import Case, Reason


def mask(case: Case) -> Reason | None:
    target, golden = case.value.target, case.value.golden
    if target is None or golden is None or case.value.phase != "forward":
        return None
    counts = [
        leaf.tensor.masked.fills if leaf.tensor.masked else None if is_masked(leaf) else 0 for leaf in (target, golden)
    ]
    if case.value.difference.relation != "mask" and is_masked(target) == is_masked(golden):
        return None
    if None in counts or counts[0] == counts[1]:
        return Reason(f"{case.what} is masked in other places than the golden one")
    return Reason(
        f"{counts[0]} positions of {case.what} are masked here and {counts[1]} in the golden run", {"masked": counts}
    )
