"""Ops that compute only the first rows of their results. The rest is whatever the memory held."""

from collections.abc import Callable
from typing import Any

_GROUPS = {"npu_grouped_matmul": "group_list", "npu_dequant_swiglu_quant": "group_index"}


def count_valid_rows(op: str, keyword: Callable[[str], Any]) -> int | None:
    """None if all rows are valid. `keyword` gives an argument by name: an array, a list, a number or None."""
    groups = keyword(_GROUPS[op]) if op in _GROUPS else None
    if groups is None or not len(groups) or keyword("group_type") == 2:  # type 2 splits the inner axis
        return None
    kind = keyword("group_list_type")
    if kind == 0:  # running totals
        return int(groups[-1])
    return int(sum(group[-1] if kind == 2 else group for group in groups))
