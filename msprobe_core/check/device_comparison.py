"""Judge one device's details file against that of a trusted device, by the standards."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from msprobe_core.check.criteria.metrics import COLUMNS, Metrics
from msprobe_core.check.criteria.standards import STANDARDS, Criterion, MeasuredTensor, objection, standard_for
from msprobe_core.check.criteria.verdicts import Status, overall
from msprobe_core.check.output.result_files import (
    RESULT_COLUMNS,
    ResultRow,
    call_of,
    details_path,
    new_result_path,
    number_cell,
)
from msprobe_core.errors import MsprobeError
from msprobe_core.io.cells import as_text, from_text, number_or
from msprobe_core.io.tables import parse_table, write_table
from msprobe_core.io.text import read_text
from msprobe_core.numerics.dtypes import canonical_dtype

# By criterion: the titles of its value and of its verdict.
_TITLES = {
    "small_wrong_ratio": ("小值域错误比值", "小值域判定结果"),
    "rmse_ratio": ("均方根误差比值", "均方根误差判定结果"),
    "max_relative_ratio": ("相对误差最大值比值", "相对误差最大值判定结果"),
    "mean_relative_ratio": ("相对误差平均值比值", "相对误差平均值判定结果"),
    "balance_ratio": ("误差均衡性比值", "误差均衡性判定结果"),
    "nonfinite_wrong": ("inf/nan错误率", "inf/nan判定结果"),
    "relative_wrong": ("相对误差错误率", "相对误差判定结果"),
    "absolute_wrong": ("绝对误差错误率", "绝对误差判定结果"),
    "unequal": ("二进制一致错误率", "二进制一致错误率判定结果"),
    "mean_ulp": ("ULP误差平均值",),
    "ulp_wrong": ("ULP误差大于阈值占比",),
    "ulp_wrong_ratio": ("ULP误差大于阈值占比比值", "ULP误差判定结果"),
    "thousandth": ("双千指标", "双千指标判定结果"),
}


class _Details(NamedTuple):
    dtype: str
    metrics: Metrics
    status: str
    message: str


class _Outcome(NamedTuple):
    status: Status
    message: str
    standard: str = ""
    criteria: tuple[Criterion, ...] = ()


def compare_details(tested: Path, trusted: Path, out: Path, standard: str) -> tuple[dict[str, ResultRow], Path]:
    """Write the two files of the comparison. Returns the rows of the result file, and its path."""
    ours, theirs = _read_details(tested), _read_details(trusted)
    if not ours.keys() & theirs.keys():
        raise MsprobeError(f"{tested} and {trusted} have no call in common. Check the same dump on both devices.")
    outcomes = {name: _compare(name, details, theirs.get(name), standard) for name, details in ours.items()}
    outcomes |= {name: _Outcome("SKIP", "the tested device's file lacks it") for name in theirs if name not in ours}
    by_call: defaultdict[str, dict[str, _Outcome]] = defaultdict(dict)
    for name, outcome in outcomes.items():
        by_call[call_of(name)][name.removeprefix(f"{call_of(name)}.")] = outcome
    rows = {call: _row(parts) for call, parts in by_call.items()}
    result = new_result_path(out, "api_precision_compare_result_")
    titles = ["API Name", *(title for pair in _TITLES.values() for title in pair), "比对结果", "比对算法", "Message"]
    write_table(details_path(result), titles, [_cells(*item) for item in outcomes.items()])
    write_table(
        result, ("API Name", *RESULT_COLUMNS[1:]), [list(map(as_text, (call, *row))) for call, row in rows.items()]
    )
    return rows, result


def _compare(name: str, ours: _Details, theirs: _Details | None, chosen: str) -> _Outcome:
    if theirs is None:
        return _Outcome("SKIP", "the trusted device's file lacks it")
    if not ours.metrics and ours.status == "error":
        return _Outcome("error", ours.message)
    if ours.status == "skip":
        return _Outcome("SKIP", ours.message or "the tested device skipped it")
    if ours.dtype != theirs.dtype and ours.metrics and theirs.metrics:
        return _Outcome("SKIP", f"the devices used different dtypes ({ours.dtype}, {theirs.dtype})")
    if ours.dtype == "float64":
        return _Outcome("SKIP", "no standard covers float64")
    op = call_of(name).partition(".")[2].rpartition(".")[0]
    standards = [standard_for(op, ours.dtype, chosen)]
    if chosen not in STANDARDS:  # release 26 of mindstudio-probe measures most ops for the benchmark standard only
        standards.append("benchmark")
    for standard in standards:
        try:
            criteria = STANDARDS[standard].apply(MeasuredTensor(op, ours.dtype, ours.metrics, theirs.metrics))
        except KeyError:
            continue
        problem = objection(standard, criteria)
        return _Outcome("error" if problem else "pass", problem, STANDARDS[standard].title, tuple(criteria))
    return _Outcome("SKIP", "it was not measured for this standard")


def _row(parts: dict[str, _Outcome]) -> ResultRow:
    forward, backward = (
        overall(outcome.status for name, outcome in parts.items() if name.startswith(phase))
        for phase in ("forward", "backward")
    )
    errors = [f"{name} {outcome.message}" for name, outcome in parts.items() if outcome.status == "error"]
    return ResultRow(
        forward, backward, "; ".join(errors or dict.fromkeys(filter(None, (part.message for part in parts.values()))))
    )


def _cells(name: str, outcome: _Outcome) -> list[str]:
    known = {item.name: [number_cell(item.value), "pass" if item.passed else "error"] for item in outcome.criteria}
    cells = [cell for key, titles in _TITLES.items() for cell in known.get(key, [" ", " "])[: len(titles)]]
    return [as_text(name), *cells, outcome.status, outcome.standard or " ", as_text(outcome.message)]


def _read_details(path: Path) -> dict[str, _Details]:
    titles, *rows = parse_table(read_text(path), "API Name", path) or [[]]
    if not {"api name", "device dtype", COLUMNS["rmse"]} <= set(titles):
        raise MsprobeError(f"{path} is not a details file. Give the accuracy_checking_details_*.csv of a PyTorch dump.")
    details = {}
    for row in rows:
        cells = defaultdict(str, zip(titles, row))
        numbers = {key: number_or(cells[title.lower()], None) for key, title in COLUMNS.items()}
        metrics = {key: value for key, value in numbers.items() if value is not None}
        entry = _Details(
            canonical_dtype(cells["device dtype"]), metrics, cells["status"].lower(), from_text(cells["message"])
        )
        details[from_text(cells["api name"])] = entry
    return {name: entry for name, entry in details.items() if ".output." in name}  # not a row of totals or notes
