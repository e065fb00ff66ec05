"""The files of mindstudio-probe's `--diff_analyze`, holding our judgement."""

import ast
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from msprobe_core.compare.verdict import Cause
from msprobe_core.io.cells import number_or
from msprobe_core.numerics.grouping import grouped
from msprobe_core.report.tables.columns import ABSENT, SUMMARIES
from msprobe_core.report.tables.rows import Outline
from msprobe_core.report.tables.table import read_rows

Items = list[dict[str, Any]]


def write_records(path: Path, table: Path, outline: Outline, causes: Sequence[Cause]) -> list[dict[str, Any]]:
    """Write a table's rows by record. Returns the entry of each of `causes` for `write_causes`."""
    blamed: dict[str, Items] = {cause.record: [] for cause in causes}
    with path.open("w", encoding="utf-8") as file:
        file.write("{")
        for number, (record, items) in enumerate(_records(table, outline)):
            is_same = all(item["Result"] == "pass" for item in items if item["state"] == "output")
            body = {"is_same": is_same and record not in blamed, "op_items": items}
            separator = "," if number else ""
            file.write(f"{separator}\n{json.dumps(record)}: {json.dumps(body)}")
            if record in blamed:
                blamed[record] = items
        file.write("\n}\n")
    return [_entry(cause, blamed[cause.record]) for cause in causes]


def write_causes(path: Path, entries: Iterable[dict[str, Any]]) -> None:
    by_rank = grouped(entries, lambda entry: f"rank_{entry['rank']}")
    path.write_text(json.dumps(by_rank, indent=1), encoding="utf-8")


def _records(table: Path, outline: Outline) -> Iterator[tuple[str, Items]]:
    rows = read_rows(table)
    header = next(rows)
    for record, sections in outline:
        items: Items = [dict(zip(header, row)) for row in islice(rows, len(sections))]
        for item, section in zip(items, sections):
            item.update({name: number_or(item[name], item[name]) for name in SUMMARIES if name in item})
            item["Requires_grad Consistent"] = item["Requires_grad Consistent"] == "True"
            stack = item.get("NPU_Stack_Info", ABSENT)
            item["NPU_Stack_Info"] = None if stack == ABSENT else ast.literal_eval(stack)
            item["state"], item["api_origin_name"] = "input" if section == "kwargs" else section, record
        if items:
            yield record, items


def _entry(cause: Cause, items: Items) -> dict[str, Any]:
    data: dict[str, Any] = {"input": {}, "output": {}}
    for item in items:
        summary = {name: item[name] for name in (*SUMMARIES[:4], "NPU MD5") if name in item}
        data["output" if item["state"] == "output" else "input"][item["NPU Name"]] = summary
    ours = {key: getattr(cause, key) for key in ("step", "rank", "module", "source", "message")}
    return {
        "op_name": cause.record,
        "data_info": data,
        "stack_info": items[0]["NPU_Stack_Info"] if items else None,
        **ours,
    }
