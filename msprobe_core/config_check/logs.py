"""The settings that verl and slime print in their logs: compare two logs, or hold one to rules."""

import ast
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msprobe_core.config_check.environment import without_secrets
from msprobe_core.config_check.scripts import flatten, read_hyperparameters
from msprobe_core.config_check.settings import Difference, can_change_numbers, meaning
from msprobe_core.config_check.verdict import Verdict
from msprobe_core.errors import MsprobeError
from msprobe_core.io.atomic import write_file
from msprobe_core.io.cells import text_cell
from msprobe_core.io.tables import write_table
from msprobe_core.io.text import read_text

Settings = dict[str, Any]

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_OPENING = "{'actor_rollout_ref':"
_ARGUMENT = re.compile(r"(?m)(?<!\S)(\w+)[ \xa0]\.{2,}[ \xa0]?(.*?)\s*$")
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


def read_verl(path: Path) -> Settings:
    """The last dictionary that was printed. Its lines have one prefix, and other output lies between them."""
    before, opening, after = _COLOUR.sub("", read_text(path)).rpartition(_OPENING)
    if not opening:
        raise MsprobeError(f"{path} has no line with {_OPENING}. Give the log of a verl run from its start.")
    prefix = re.escape(before.rpartition("\n")[2].rstrip())
    own_line = re.compile(
        re.sub(r"\d+(?=\\?[-:.,/ \]])", r"\\d+", prefix) + r"""\s+(['"\[({\d-].*|(?:True|False|None)\W.*)"""
    )
    first, *rest = (opening + after).split("\n", _LONGEST_DICTIONARY)[:_LONGEST_DICTIONARY]
    lines: list[str] = []
    for line in [first, *(match[1] for match in map(own_line.fullmatch, rest) if match)]:
        lines.append(re.sub(r"\s*\[repeated \d+x across cluster\].*", "", line).rstrip())
        if lines[-1].endswith("}"):
            with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
                return without_secrets(dict(ast.literal_eval("\n".join(lines))))
    raise MsprobeError(f"{path}: the settings after the last {_OPENING} are cut short or garbled. Give the whole log.")


def read_slime(path: Path) -> Settings:
    blocks = re.findall(r"(?s)--\sarguments\s--(.*?)--\send\sof\sarguments\s--", _COLOUR.sub("", read_text(path)))
    if not blocks or not (found := _ARGUMENT.findall(blocks[-1])):
        raise MsprobeError(f"{path} has no whole list of Megatron's arguments. Give the log of a slime run.")
    return without_secrets({name: _typed(text) for name, text in found})


def compare_logs(read: Callable[[Path], Settings], npu: Path, bench: Path, output: Path) -> Verdict:
    settings = {"NPU": read(npu), "bench": read(bench)}
    ignored = re.compile("profile" if read is read_slime else "profiler/|(?<![a-z])ray_")
    for side, nested in settings.items():
        write_file(output / f"{side}_config.json", json.dumps(nested, indent=2, ensure_ascii=False))
    ours, theirs = (flatten(nested, "/") for nested in settings.values())
    keys = [key for key in {**ours, **theirs} if not ignored.search(key)]
    header = ["超参名称", "NPU生效值", "bench生效值", "是否一致"]
    return _table(output / "hyper_params_compare.csv", header, keys, {"on the NPU": ours, "in bench": theirs})


def verify_log(log: Path, rules_file: Path | None, output: Path) -> Verdict:
    """A setting that the log does not have breaks no rule."""
    rules = _RULES
    if rules_file is not None:
        rules = {key.replace(".", "/"): value for key, value in read_hyperparameters([rules_file]).items()}
    nested = read_verl(log)
    write_file(output / "tgt_config.json", json.dumps(nested, indent=2, ensure_ascii=False))
    flat = flatten(nested, "/")
    # A variable is set under Ray's `env_vars`, or nowhere.
    found = {key.rpartition("/")[2]: value for key, value in flat.items() if "env_vars/" in key} | flat
    absent = rules.keys() - found
    if len(absent) == len(rules):
        raise MsprobeError(f"{log} has none of the settings that the rules name. Check the rules' keys.")
    header = ["关键参数名称", "bench生效值", "target生效值", "是否一致"]
    sides = {"by the rule": rules, "in the log": found}
    verdict = _table(output / "hyper_params_verify.csv", header, list(rules), sides, frozenset(absent))
    verdict.notes += [f"Not in the log, and so not checked: {len(absent)} of {len(rules)} rules."] * bool(absent)
    return verdict


def _table(
    path: Path, header: list[str], keys: list[str], sides: Mapping[str, Settings], skipped: frozenset[str] = frozenset()
) -> Verdict:
    rows, differences = [], []
    for key in sorted(keys):
        shown = [repr(side[key]) if key in side else "NA" for side in sides.values()]
        first, second = (meaning(side[key]) if key in side else None for side in sides.values())
        cells = [text if re.fullmatch(r"[-+\d.e]+", text) else text_cell(text) for text in (key, *shown)]
        rows.append([*cells, "NA" if key in skipped else "是" if first == second else "否"])
        if rows[-1][-1] == "否":
            values = " and ".join(f"{value} {where}" for value, where in zip(shown, sides))
            differences.append(Difference(f"{key} is {values}", can_change_numbers(key)))
    write_table(path, header, rows)
    return Verdict(differences, path)


def _typed(text: str) -> Any:
    for convert in ({"True": True, "False": False}.__getitem__, int, float):
        with suppress(KeyError, ValueError):
            return convert(text)
    return text
