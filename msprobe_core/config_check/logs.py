"""The settings that verl and slime print in their logs: compare two logs, or hold one to rules."""

import ast
import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msprobe_core.account import Doubt
from msprobe_core.config_check.harmless import can_change_numbers
from msprobe_core.config_check.scripts import flatten, read_settings
from msprobe_core.config_check.values import conceal_setting, meaning
from msprobe_core.config_check.verdict import ConfigDifference, SettingsVerdict, some_of
from msprobe_core.errors import MsprobeError
from msprobe_core.io.atomic import write_file
from msprobe_core.io.cells import text_cell
from msprobe_core.io.tables import write_table
from msprobe_core.io.text import read_text

Settings = dict[str, Any]

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_OPENING = "{'actor_rollout_ref':"
_RAY_PREFIX = re.compile(r"\((?:[\w.:-]+ ){0,3}pid=\d+(?:, [^()\n]*)?\) ")
_REPEATED = re.compile(r"\s*\[repeated \d+x across cluster\].*")
# Megatron fills a name up to 48 characters with dots, so a long one has few or none.
_ARGUMENT = re.compile(r"(?m)(?<!\S)(?:(\w+)[ \xa0]\.{2,}|(\w{47,})[ \xa0]\.?)[ \xa0]?(.*?)[^\S\n]*$")
# The settings of profilers and of Ray's cluster, but not of the environment that Ray gives its workers.
_LEFT_OUT = re.compile(r"(.*/)?\w*profiler/.*|(ray_kwargs|ray_init)/(?!(.*/)?runtime_env/).*")
_LONGEST_DICTIONARY = 20_000  # lines
# What makes two runs of verl comparable.
_RULES: Settings = {
    "VLLM_ASCEND_ENABLE_NZ": 0,
    **dict.fromkeys(
        """
        data/shuffle critic/shuffle actor_rollout_ref/actor/shuffle trainer/balance_batch algorithm/filter_groups/enable
        critic/use_dynamic_bsz actor_rollout_ref/actor/use_dynamic_bsz actor_rollout_ref/ref/log_prob_use_dynamic_bsz
        actor_rollout_ref/rollout/log_prob_use_dynamic_bsz
        actor_rollout_ref/actor/megatron/override_transformer_config/use_ascend_mc2
        actor_rollout_ref/actor/override_transformer_config/calculate_per_token_loss
        """.split(),
        False,
    ),
    **dict.fromkeys(
        """
        actor_rollout_ref/actor/load_weight actor_rollout_ref/ref/load_weight critic/model/use_remove_padding
        actor_rollout_ref/actor/use_remove_padding actor_rollout_ref/model/use_remove_padding
        """.split(),
        True,
    ),
}


def _read_log(path: Path) -> str:
    """Ray may glue one worker's line onto the end of another's, so each of its prefixes begins a line here."""
    text = _RAY_PREFIX.sub(r"\n\g<0>", _COLOUR.sub("", read_text(path)))
    return _REPEATED.sub("", text).replace("\n\n", "\n")


def _literal(text: str) -> Any:
    """As `ast.literal_eval`, which does not know `inf` and `nan`."""

    class NamedFloats(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.Constant:
            return ast.Constant(float(node.id))

    return ast.literal_eval(NamedFloats().visit(ast.parse(text, mode="eval")))


def read_verl(path: Path) -> Settings:
    """The last dictionary that was printed. Its lines have one prefix, and other output lies between them."""
    before, opening, after = _read_log(path).rpartition(_OPENING)
    if not opening:
        raise MsprobeError(f"{path} has no line with {_OPENING}. Give the log of a verl run from its start.")
    prefix = re.escape(before.rpartition("\n")[2].rstrip())
    own_line = re.compile(
        re.sub(r"\d+(?=\\?[-:.,/ \]])", r"\\d+", prefix) + r"""\s+(['"\[({\d-].*|(?:True|False|None)\W.*)"""
    )
    first, *rest = (opening + after).split("\n", _LONGEST_DICTIONARY)[:_LONGEST_DICTIONARY]
    lines: list[str] = []
    for line in [first, *(match[1] for match in map(own_line.fullmatch, rest) if match)]:
        lines.append(line.rstrip())
        if lines[-1].endswith("}"):
            with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
                return conceal_setting(dict(_literal("\n".join(lines))))
    raise MsprobeError(f"{path}: the settings after the last {_OPENING} are cut short or garbled. Give the whole log.")


def read_slime(path: Path) -> Settings:
    blocks = re.findall(r"(?s)--\sarguments\s--(.*?)--\send\sof\sarguments\s--", _read_log(path))
    if not blocks or not (found := _ARGUMENT.findall(blocks[-1])):
        raise MsprobeError(f"{path} has no whole list of Megatron's arguments. Give the log of a slime run.")
    return conceal_setting({name or long_name: _typed(text) for name, long_name, text in found})


def compare_logs(read: Callable[[Path], Settings], npu: Path, bench: Path, output: Path) -> SettingsVerdict:
    settings = {"NPU": read(npu), "bench": read(bench)}
    for side, nested in settings.items():
        write_file(output / f"{side}_config.json", json.dumps(nested, indent=2, ensure_ascii=False))
    ours, theirs = (flatten(nested, "/") for nested in settings.values())
    keys = [key for key in {**ours, **theirs} if not _is_left_out(key)]
    header = ["超参名称", "NPU生效值", "bench生效值", "是否一致"]
    sides = {"on the NPU": ours, "in bench": theirs}
    verdict = SettingsVerdict(output / "hyper_params_compare.csv")
    for key, line in _write_rows(verdict.result, header, keys, sides).items():
        values = [side[key] for side in sides.values() if key in side]
        verdict.differences.append(ConfigDifference(line, can_change_numbers(key, *values)))
    if left_out := len({**ours, **theirs}) - len(keys):
        verdict.notes.append(f"Left out: {left_out} settings of profilers and of Ray's cluster.")
    return verdict


def _is_left_out(key: str) -> bool:
    return bool(_LEFT_OUT.fullmatch(key)) or (key.startswith("profile") and not can_change_numbers(key))


def verify_log(log: Path, rules_file: Path | None, output: Path) -> SettingsVerdict:
    rules = _RULES
    if rules_file is not None:
        written = read_settings(rules_file).settings
        rules = {key.replace(".", "/"): conceal_setting(value) for key, value in written.items()}
    nested = read_verl(log)
    write_file(output / "tgt_config.json", json.dumps(nested, indent=2, ensure_ascii=False))
    flat = flatten(nested, "/")
    # A variable is set under Ray's `env_vars`, or nowhere.
    found = {key.rpartition("/")[2]: value for key, value in flat.items() if "env_vars/" in key} | flat
    absent = [key for key in rules if key not in found]
    if len(absent) == len(rules):
        raise MsprobeError(f"{log} has none of the settings that the rules name. Check the rules' keys.")
    header = ["关键参数名称", "bench生效值", "target生效值", "是否一致"]
    verdict = SettingsVerdict(output / "hyper_params_verify.csv")
    broken = _write_rows(verdict.result, header, list(rules), {"by the rule": rules, "in the log": found}, absent)
    verdict.differences = [ConfigDifference(line) for line in broken.values()]
    if rules_file is not None:
        verdict.doubts = [Doubt("absent_setting", f"the log has no {key}", "check the rule's key") for key in absent]
    elif absent:  # the built-in rules cover several versions and backends of verl
        verdict.notes.append(f"Not in the log, and so not checked: {some_of(absent)}.")
    return verdict


def _write_rows(
    path: Path, header: list[str], keys: list[str], sides: Mapping[str, Settings], skipped: Collection[str] = ()
) -> dict[str, str]:
    """Returns a line for each key that differs."""
    rows, lines = [], {}
    for key in sorted(keys):
        shown = [repr(side[key]) if key in side else "NA" for side in sides.values()]
        first, second = ([meaning(side[key])] if key in side else [] for side in sides.values())
        cells = [text if re.fullmatch(r"[-+\d.e]+", text) else text_cell(text) for text in (key, *shown)]
        rows.append([*cells, "NA" if key in skipped else "是" if first == second else "否"])
        if rows[-1][-1] == "否":
            lines[key] = f"{key} is " + " and ".join(f"{value} {where}" for value, where in zip(shown, sides))
    write_table(path, header, rows)
    return lines


def _typed(text: str) -> Any:
    for convert in ({"True": True, "False": False}.__getitem__, int, float):
        with suppress(KeyError, ValueError):
            return convert(text)
    return text
