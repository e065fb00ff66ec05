"""The values are the same, in another order."""

from msprobe_core.compare.measure import patterns
from msprobe_core.compare.rules.case import Case, Reason
from msprobe_core.compare.rules.values.cast import cast


def order(case: Case) -> Reason | None:
    target, golden = case.value.target, case.value.golden
    if target is None or golden is None or not target.is_tensor:
        return None
    if not patterns.is_permutation(target, golden, case.value.error, case.noise):
        return None
    if cast(case):  # rounding has no direction, so it keeps the statistics too
        return None
    remark = case.graph.pairing.target.vocabulary.remark(target.call, target.label, "transposed")
    if patterns.is_transposed(target, golden, case.graph.ruler, case.noise):
        return Reason(f"{case.what} is transposed{remark}")
    is_square = len(target.shape) == 2 and target.shape[0] == target.shape[1] and not target.data_name
    message = f"{case.what} has the same values in another order"
    if is_square:
        message += f", perhaps transposed{remark}"
    return Reason(message)
