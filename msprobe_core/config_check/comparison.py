"""Compare two packs. Each check gives the rows of its sheet, and adds to the verdict."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from msprobe_core.account import Doubt
from msprobe_core.config_check.environment import COUNTERPARTS, PACKAGES, VARIABLES, read_packages
from msprobe_core.config_check.harmless import can_change_numbers
from msprobe_core.config_check.hyperparameters import compare_settings
from msprobe_core.config_check.pack import Pack, RandomCalls
from msprobe_core.config_check.tensors import STATISTICS, compare_tensors
from msprobe_core.config_check.values import meaning
from msprobe_core.config_check.verdict import ConfigDifference, SettingsVerdict, SheetRow, against, some_of
from msprobe_core.errors import MsprobeError
from msprobe_core.report.tables.xlsx import write_xlsx


def compare_packs(bench_path: Path, cmp_path: Path, output: Path) -> SettingsVerdict:
    bench, cmp = Pack(bench_path), Pack(cmp_path)
    verdict, summary, sheets = SettingsVerdict(output / "result.xlsx"), [["filename", "pass_check"]], {}
    lines = {"seeds": list(_seeds(bench, cmp))}
    for name, (check, header) in _CHECKS.items():
        if bench.names(name) and cmp.names(name):
            rows = list(check(bench, cmp, verdict))
            levels = {row.level for row in rows} | ({"error"} if name == "random" and lines["seeds"] else set())
            summary.append([name, next((level for level in ("error", "warning") if level in levels), "pass")])
            sheets[name] = [header, *(row.cells for row in rows)]
            lines[name] = [ConfigDifference(f"{name}: {row.line}", row.matters) for row in rows if row.line]
    if not sheets:
        raise MsprobeError(f"{bench_path} and {cmp_path} have nothing in common to compare. Pack both runs alike.")
    order = ("hyperparameters", "seeds", "env", "dataset", "weights", "random", "pip")
    verdict.differences = list(dict.fromkeys(line for name in order for line in lines.get(name, ())))
    _account_for_checks([name for name in _CHECKS if name not in sheets], bench, cmp, verdict)
    bench.unpack(output / "bench")
    cmp.unpack(output / "cmp")
    write_xlsx(verdict.result, {"summary": summary, **sheets}, typed=True)
    return verdict


def _account_for_checks(skipped: list[str], bench: Pack, cmp: Pack, verdict: SettingsVerdict) -> None:
    if "hyperparameters" in skipped:
        list(compare_settings(bench, cmp, verdict))  # no rows, but a doubt if one pack holds settings
    for side, pack in (("bench", bench), ("cmp", cmp)):
        if held := [name for name in skipped if pack.names(name) and name != "hyperparameters"]:
            message = f"only {side} holds {', '.join(held)}"
            verdict.doubts.append(Doubt("one_sided_checks", message, "pack both runs alike"))
    if absent := [name for name in skipped if not bench.names(name) and not cmp.names(name)]:
        verdict.notes.append(f"Neither pack holds: {', '.join(absent)}.")
    if "dataset" not in skipped and not (bench.names("seeds") and cmp.names("seeds")):
        verdict.notes.append("Seeds and the order of the data are not compared: mindstudio-probe does not pack them.")
    elif "dataset" not in skipped and not (bench.names("as_written") and cmp.names("as_written")):
        verdict.notes.append("Buffers and arguments that are not tensors are not compared: an older pack lacks them.")


def _environment(bench: Pack, cmp: Pack, verdict: SettingsVerdict) -> Iterator[SheetRow]:
    ours, theirs = bench.read("env"), cmp.read("env")
    pairs = {name: name for name in VARIABLES if name in ours or name in theirs}
    for first, second in [*COUNTERPARTS, *map(reversed, COUNTERPARTS)]:
        if first in ours.keys() - theirs and second in theirs.keys() - ours:
            pairs[first] = pairs.pop(second)
    for name, other in pairs.items():
        if meaning(ours.get(name, VARIABLES[name])) != meaning(theirs.get(other, VARIABLES[other])):
            values = ours.get(name), theirs.get(other)
            level = "error" if name in ours and other in theirs else "warning"
            line = against(name if name in ours else "", other if other in theirs else "", *values)
            matters = can_change_numbers(name, *(value for value in values if value is not None))
            yield SheetRow([name, other, *values, level], level, line, matters)


def _packages(bench: Pack, cmp: Pack, verdict: SettingsVerdict) -> Iterator[SheetRow]:
    ours, theirs = (read_packages(pack.members["pip"].decode()) for pack in (bench, cmp))
    others = []
    for name in dict.fromkeys([*PACKAGES, *ours, *theirs]):
        versions = [side.get(name, "not installed") for side in (ours, theirs)]
        if versions[0] != versions[1] and name in PACKAGES:
            yield SheetRow([name, *versions, "error"], "error", against(name, name, *versions))
        elif versions[0] != versions[1]:
            others.append(name)
            yield SheetRow([name, *versions, "warning"], "warning")
    if others:
        verdict.notes.append(f"Packages that differ, and that are not known to compute anything: {some_of(others)}.")


def _random_calls(bench: Pack, cmp: Pack, verdict: SettingsVerdict) -> Iterator[SheetRow]:
    """Calls pair by their innermost function and line of code, since paths differ between machines."""
    skipped = () if bench.names("seeds") and cmp.names("seeds") else ("tensor.", "functional.")  # only we count those
    for member in sorted(bench.names("random") ^ cmp.names("random")):
        message = f"random: only one pack holds {Path(member).stem}"
        verdict.doubts.append(Doubt("missing_ranks", message, "let every rank of both runs write"))
    for member in sorted(bench.names("random") & cmp.names("random")):
        rank = int(re.findall(r"\d+", member)[0])
        sides = [pack.read(member, dict[str, list[RandomCalls]]) for pack in (bench, cmp)]
        for op in (op for op in {**sides[0], **sides[1]} if not op.startswith(skipped)):
            counts: list[Counter[str]] = [Counter(), Counter()]
            stacks: list[dict[str, str]] = [{}, {}]
            for side, counted, shown in zip(sides, counts, stacks):
                for calls in side.get(op, ()):
                    site = "".join(calls.stack[-1:]).partition(", in ")[2]
                    counted[site] += calls.count
                    shown.setdefault(site, "\n".join(calls.stack))
            ours, theirs = (counted.total() for counted in counts)
            line = f"rank {rank} calls {op} {ours} times in bench and {theirs} times in cmp" if ours != theirs else ""
            for site in {**counts[0], **counts[1]}:
                equal = counts[0][site] == counts[1][site]
                cells = [op, rank, *(shown.get(site) for shown in stacks), *(each[site] for each in counts), equal]
                yield SheetRow(cells, "pass" if equal else "error", line)


def _seeds(bench: Pack, cmp: Pack) -> Iterator[ConfigDifference]:
    """A seeding that only one side has is found by the count of its calls."""
    for member in sorted(bench.names("seeds") & cmp.names("seeds")):
        ours, theirs = bench.read(member), cmp.read(member)
        for op in (op for op in ours if op in theirs and None not in (ours[op], theirs[op]) and ours[op] != theirs[op]):
            values = (", ".join(side[op]) if isinstance(side[op], list) else side[op] for side in (ours, theirs))
            yield ConfigDifference(f"seeds: on {Path(member).stem}, {against(op, op, *values)}")


_RELATIVE = ["equal", *(f"{name}_relative_diff" for name in STATISTICS)]
_CHECKS: dict[str, tuple[Callable[[Pack, Pack, SettingsVerdict], Iterator[SheetRow]], list[str]]] = {
    "env": (_environment, "bench_env_name cmp_env_name bench_value cmp_value level".split()),
    "pip": (_packages, ["package", "bench version", "cmp version", "level"]),
    "dataset": (partial(compare_tensors, "dataset"), ["step", "rank", "tag", *_RELATIVE]),
    "weights": (partial(compare_tensors, "weights"), ["step", "rank", "weight_name", *_RELATIVE]),
    "hyperparameters": (
        compare_settings,
        "file_name bench_para cmp_para bench_value cmp_value matched_with level".split(),
    ),
    "random": (_random_calls, "op rank bench_stack cmp_stack bench_count cmp_count check_result".split()),
}
