"""Only some rows, such as tokens, are wrong."""

from msprobe_core.compare.measure.row_map import FEW_STAND_OUT, departure_threshold, errors_by_row
from msprobe_core.compare.rules.case import Case, Reason


def few_rows(case: Case) -> Reason | None:
    value, pairing = case.value, case.graph.pairing
    rows, ours, theirs = value.difference.rows, value.target, value.golden
    if not (rows and ours and theirs) or rows.worst <= max(FEW_STAND_OUT * rows.typical, case.noise):
        return None
    errors = errors_by_row(pairing.target.dump, ours, pairing.golden.dump, theirs, case.scale, rows.padding_differs)
    wrong = 0 if errors is None else int((errors >= departure_threshold(errors, value.inherited, ours, theirs)).sum())
    if not wrong:
        return None
    which = f"row {list(rows.place)}" if wrong == 1 else f"{wrong} rows, most of all {list(rows.place)},"
    typical = f"in a typical row by {rows.typical:.1e}" if rows.typical else "not at all in a typical row"
    message = f"{case.what} differs in {which} by {rows.worst:.1e}, and {typical}"
    return Reason(message, {"row_index": list(rows.place), "rows": wrong, "row_error": rows.worst})
