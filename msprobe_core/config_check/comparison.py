"""Compare two packs. Each check gives the rows of its sheet, and its lines of the verdict."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from msprobe_core.checkpoint.names import pair_by_name
from msprobe_core.config_check.environment import COUNTERPARTS, PACKAGES, VARIABLES
from msprobe_core.config_check.pack import Pack
from msprobe_core.config_check.settings import Difference, can_change_numbers, meaning, pair_keys, setting_meaning
from msprobe_core.config_check.verdict import Verdict
from msprobe_core.errors import MsprobeError
from msprobe_core.numerics.dtypes import canonical_dtype
from msprobe_core.numerics.fingerprint import distance
from msprobe_core.report.tables.xlsx import write_xlsx

_STATISTICS = ("max", "min", "mean", "norm")
_TOLERANCE = 1e-5  # devices sum in different orders
_FLOAT32_TOLERANCE = 1e-3  # mindstudio-probe sums in float32


class _Row(NamedTuple):
    cells: list[Any]
    level: str
    """`pass`, `warning` or `error`."""
    line: str = ""
    matters: bool = True


class _Calls(msgspec.Struct):
    count: int
    stack: list[str]


class _Fingerprint(msgspec.Struct):
    dtype: str
    shape: list[int]
    fingerprint: str


def compare_packs(bench_path: Path, cmp_path: Path, output: Path) -> Verdict:
    bench, cmp = Pack(bench_path), Pack(cmp_path)
    verdict, summary, sheets = Verdict([], output / "result.xlsx"), [["filename", "pass_check"]], {}
    lines: dict[str, list[Difference]] = {"seeds": list(_seeds(bench, cmp))}
    for name, (check, header) in _CHECKS.items():
        if bench.names(name) & cmp.names(name):
            rows = list(check(bench, cmp))
            levels = {row.level for row in rows} | ({"error"} if name == "random" and lines["seeds"] else set())
            summary.append([name, next((level for level in ("error", "warning") if level in levels), "pass")])
            sheets[name] = [header, *(row.cells for row in rows)]
            lines[name] = [Difference(f"{name}: {row.line}", row.matters) for row in rows if row.line]
    if not sheets:
        raise MsprobeError(f"{bench_path} and {cmp_path} have nothing in common to compare. Pack both runs alike.")
    order = ("hyperparameters", "seeds", "env", "dataset", "weights", "random", "pip")
    verdict.differences = list(dict.fromkeys(line for name in order for line in lines.get(name, ())))
    if absent := [name for name in _CHECKS if name not in sheets]:
        verdict.notes.append(f"Not compared, since a pack lacks them: {', '.join(absent)}.")
    if "hyperparameters" in sheets and bench.names("hyperparameters") != cmp.names("hyperparameters"):
        verdict.notes.append(
            "Only one pack has the settings of scripts, or of the running job: those are not compared."
        )
    if "dataset" in sheets and not (bench.names("seeds") and cmp.names("seeds")):
        verdict.notes.append("Seeds and the order of the data are not compared: mindstudio-probe does not pack them.")
    elif "dataset" in sheets and (alone := len(bench.names("dataset") ^ cmp.names("dataset"))):
        verdict.notes.append(f"Not compared: {alone} steps of ranks that only one pack holds.")
    bench.unpack(output / "bench")
    cmp.unpack(output / "cmp")
    write_xlsx(verdict.result, {"summary": summary, **sheets}, typed=True)
    return verdict


def _against(name: str, other: str, ours: Any, theirs: Any) -> str:
    shown = ["not set" if value is None else value for value in (ours, theirs)]
    second = f"{other} is " if name and other and name != other else ""
    return f"{name or other} is {shown[0]} in bench and {second}{shown[1]} in cmp"


def _environment(bench: Pack, cmp: Pack) -> Iterator[_Row]:
    ours, theirs = bench.read("env"), cmp.read("env")
    pairs = {name: name for name in VARIABLES if name in ours or name in theirs}
    for first, second in [*COUNTERPARTS, *map(reversed, COUNTERPARTS)]:
        if first in ours.keys() - theirs and second in theirs.keys() - ours:
            pairs[first] = pairs.pop(second)
    for name, other in pairs.items():
        if meaning(ours.get(name, VARIABLES[name])) != meaning(theirs.get(other, VARIABLES[other])):
            values = ours.get(name), theirs.get(other)
            level = "error" if name in ours and other in theirs else "warning"
            yield _Row([name, other, *values, level], level, _against(name, other, *values), can_change_numbers(name))


def _packages(bench: Pack, cmp: Pack) -> Iterator[_Row]:
    lines = (
        re.findall(r"(?m)^([\w.-]+)=+(\S+)", pack.members["pip"].decode(errors="replace")) for pack in (bench, cmp)
    )
    ours, theirs = ({name.lower().replace("_", "-"): version for name, version in found} for found in lines)
    for name in PACKAGES:
        if ours.get(name) != theirs.get(name):
            versions = [side.get(name, "not installed") for side in (ours, theirs)]
            yield _Row([name, *versions, "error"], "error", _against(name, name, *versions))


def _hyperparameters(bench: Pack, cmp: Pack) -> Iterator[_Row]:
    for member in sorted(bench.names("hyperparameters") & cmp.names("hyperparameters"), reverse=True):
        ours, theirs = bench.read(member), cmp.read(member)
        for key, other, how in pair_keys(ours, theirs):
            values = ours.get(key), theirs.get(other)
            differ = how and setting_meaning(key, values[0], how) != setting_meaning(other, values[1], how)
            if differ or how not in ("pure name", "mapping"):  # names that are only alike may be different settings
                level, cells = "error" if differ else "warning", [None if at is None else str(at) for at in values]
                cells = [Path(member).name, key or None, other or None, *cells, how or None, level]
                yield _Row(cells, level, _against(key, other, *values), can_change_numbers(key or other))


def _tensors(kind: str, bench: Pack, cmp: Pack) -> Iterator[_Row]:
    """Only the first step that differs gets lines: the later ones follow from it."""
    places = sorted((list(map(int, re.findall(r"\d+", name))), name) for name in bench.names(kind) & cmp.names(kind))
    first_step = None
    for (step, rank), member in places:
        ours, theirs = (dict(_statistics(pack.read(member), "")) for pack in (bench, cmp))
        prints = [pack.read(f"fingerprints/{member}", dict[str, _Fingerprint]) for pack in (bench, cmp)]
        pairs = pair_by_name(ours, theirs)
        alone = {tag: "only bench have" for tag in ours if tag not in pairs}
        alone |= dict.fromkeys(sorted(theirs.keys() - set(pairs.values())), "only cmp have")
        rows: list[tuple[list[Any], str]] = [
            ([tag, side, *[None] * 4], f"is only in {side.split()[1]}") for tag, side in alone.items()
        ]
        for tag, other in pairs.items():
            reason = _inequality(ours[tag], theirs[other], prints[0].get(tag), prints[1].get(other))
            shares = [abs(a - b) / a if a else float("inf") if b else 0 for a, b in zip(ours[tag], theirs[other])]
            rows.append(([tag, not reason, *shares], reason))
        differing = [(cells[0], reason) for cells, reason in rows if reason]
        first_step = step if differing and first_step is None else first_step
        for cells, reason in rows:
            more = f", and {len(differing) - 1} more differ" * (len(differing) > 1)
            is_listed = step == first_step and (cells[0], reason) in differing[:1]
            line = f"at step {step} of rank {rank}, {cells[0]} {reason}{more}" if is_listed else ""
            yield _Row([step, rank, *cells], "error" if reason else "pass", line)


def _statistics(node: Any, tag: str) -> Iterator[tuple[str, list[float]]]:
    if isinstance(node, dict) and all(isinstance(node.get(key), int | float) for key in _STATISTICS):
        yield tag, [node[key] for key in _STATISTICS]
    elif isinstance(node, dict):
        for key, item in node.items():
            yield from _statistics(item, f"{tag}.{key}".lstrip("."))


def _inequality(ours: list[float], theirs: list[float], first: _Fingerprint | None, second: _Fingerprint | None) -> str:
    if first and second and first.shape != second.shape:
        return f"has the shape {first.shape} in bench and {second.shape} in cmp"
    dtypes = [canonical_dtype(one.dtype) for one in (first, second) if one and "float" in one.dtype.lower()]
    if len(set(dtypes)) > 1:
        return "is {} in bench and {} in cmp".format(*dtypes)
    tolerance = _TOLERANCE if bool(first) == bool(second) else _FLOAT32_TOLERANCE
    scales = [max(map(abs, ours[:2]))] * 3 + [ours[3]]
    if any(str(a) != str(b) and not abs(a - b) <= tolerance * scale for a, b, scale in zip(ours, theirs, scales)):
        return f"has other values (norm {ours[3]:.6g} in bench and {theirs[3]:.6g} in cmp)"
    if first and second and all(re.fullmatch("[0-9a-f]{128}", one.fingerprint) for one in (first, second)):  # noqa: SIM102
        if distance(bytes.fromhex(first.fingerprint), 1, bytes.fromhex(second.fingerprint), 1) > _TOLERANCE:
            return "has the same statistics, but its elements differ or are in another order"
    return ""


def _random_calls(bench: Pack, cmp: Pack) -> Iterator[_Row]:
    """Calls pair by their innermost function and line of code, since paths differ between machines."""
    skipped = () if bench.names("seeds") and cmp.names("seeds") else ("tensor.", "functional.")  # only we count those
    for member in sorted(bench.names("random") & cmp.names("random")):
        rank = int(re.findall(r"\d+", member)[0])
        sides = [pack.read(member, dict[str, list[_Calls]]) for pack in (bench, cmp)]
        for op in (op for op in {**sides[0], **sides[1]} if not op.startswith(skipped)):
            counts: list[Counter[str]] = [Counter(), Counter()]
            stacks: list[dict[str, str]] = [{}, {}]
            for side, counted, shown in zip(sides, counts, stacks):
                for calls in side.get(op, ()):
                    site = "".join(calls.stack[-1:]).partition(", in ")[2]
                    counted[site] += calls.count
                    shown.setdefault(site, "\n".join(calls.stack))
            ours, theirs = (counted.total() for counted in counts)
            line = f"rank {rank} calls {op} {ours} times in bench and {theirs} times in cmp" * (ours != theirs)
            for site in {**counts[0], **counts[1]}:
                equal = counts[0][site] == counts[1][site]
                cells = [op, rank, *(shown.get(site) for shown in stacks), *(each[site] for each in counts), equal]
                yield _Row(cells, "pass" if equal else "error", line)


def _seeds(bench: Pack, cmp: Pack) -> Iterator[Difference]:
    for member in sorted(bench.names("seeds") & cmp.names("seeds")):
        ours, theirs = bench.read(member), cmp.read(member)
        for op in (op for op in ours if op in theirs and None not in (ours[op], theirs[op]) and ours[op] != theirs[op]):
            values = (", ".join(side[op]) if isinstance(side[op], list) else side[op] for side in (ours, theirs))
            yield Difference(f"seeds: on {Path(member).stem}, {_against(op, op, *values)}")


_RELATIVE = ["equal", *(f"{name}_relative_diff" for name in _STATISTICS)]
_CHECKS: dict[str, tuple[Callable[[Pack, Pack], Iterator[_Row]], list[str]]] = {
    "env": (_environment, "bench_env_name cmp_env_name bench_value cmp_value level".split()),
    "pip": (_packages, ["package", "bench version", "cmp version", "level"]),
    "dataset": (partial(_tensors, "dataset"), ["step", "rank", "tag", *_RELATIVE]),
    "weights": (partial(_tensors, "weights"), ["step", "rank", "weight_name", *_RELATIVE]),
    "hyperparameters": (
        _hyperparameters,
        "file_name bench_para cmp_para bench_value cmp_value matched_with level".split(),
    ),
    "random": (_random_calls, "op rank bench_stack cmp_stack bench_count cmp_count check_result".split()),
}
