"""Only some rows, such as tokens, are wrong."""

from msprobe_core.compare.rules.case import Case, Reason


def few_rows(case: Case) -> Reason | None:
    rows = case.value.difference.rows
    if rows is None or rows.worst <= 10 * max(rows.typical, case.noise / 10):
        return None
    which = f"row {list(rows.place)}" if rows.wrong == 1 else f"{rows.wrong} rows, most of all {list(rows.place)},"
    typical = f"in a typical row by {rows.typical:.1e}" if rows.typical else "not at all in a typical row"
    message = f"{case.what} differs in {which} by {rows.worst:.1e}, and {typical}"
    return Reason(message, {"row_index": list(rows.place), "rows": rows.wrong, "row_error": rows.worst})
