"""mindstudio-probe's four kinds of mapping file, read into plain rules. The target's name is on the left."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msprobe_core.compare.pair.mapping.yaml_lines import Written, read_yaml
from msprobe_core.compare.pair.pairing import Pairing
from msprobe_core.compare.verdict import Layout
from msprobe_core.dump.records import Leaf
from msprobe_core.errors import did_you_mean
from msprobe_core.io.atomic import replacing

Source = str | os.PathLike[str]

_LAYOUT = "layout"
_UNPAIRED = ("n/a", "null", "none", "~", "")
# The section of the record that each list of an API mapping speaks of, in the spellings that mindstudio-probe has used.
_SLOTS = {"args": "input", "outputs": "output", "output": "output", "parameters": "parameters", "parameters_grad": ""}
_API_KEYS = [f"{side}_{key}" for key in ("api", *_SLOTS) for side in ("ms", "pt")]
_LONGEST_PLAIN_KEY = 1000  # YAML allows 1,024 characters before a colon


class MappingRule(NamedTuple):
    target: str
    golden: str
    """Empty for a row that is to stay unpaired."""
    place: str
    """The file and line."""


class ApiRule(NamedTuple):
    rule: MappingRule
    slots: dict[str, dict[str, str]]
    """By section, the golden position of each target position."""


@dataclass
class Mappings:
    rows: list[MappingRule] = field(default_factory=list)
    cells: list[MappingRule] = field(default_factory=list)
    layers: dict[str, dict[str, MappingRule]] = field(default_factory=dict)
    """By the parent's class, then by the target's child."""
    apis: list[ApiRule] = field(default_factory=list)
    ranks: dict[str, list[int]] = field(default_factory=dict)
    """For `target` and `golden`, the order in which the ranks hold shards."""
    unpaired_layers: Collection[str] = ()
    """The paths of the target's layers that are to have no partner."""


def read_mappings(
    data: Source | Mapping[str, str] | None, cell: Source | None, layer: Source | None, api: Source | None
) -> Mappings:
    mappings = Mappings()
    if isinstance(data, Mapping):
        given = {key: tuple(Written(str(name), "data_mapping", 0) for name in (key, data[key])) for key in data}
        mappings.rows = _rows(Written(given, "data_mapping", 0))
    elif data is not None:
        written = read_yaml(Path(data))
        if isinstance(written.value, dict) and _LAYOUT in written.value:
            mappings.ranks = _ranks(written.value.pop(_LAYOUT)[1])
        mappings.rows = _rows(written)
    if cell is not None:
        mappings.cells = _names(read_yaml(Path(cell)), "lines such as `fc2.Dense: fc2.Linear`")
    if layer is not None:
        for parent, children in read_yaml(Path(layer)).pairs("a class, then its children, as in `Block: {ffn: mlp}`"):
            rules = _names(children, f"the children of {parent.value} on indented lines, such as `ffn: mlp`")
            mappings.layers[parent.value] = {rule.target: rule for rule in rules}
    if api is not None:
        mappings.apis = [_api(item) for item in read_yaml(Path(api)).items()]
    return mappings


def _ranks(layout: Written) -> dict[str, list[int]]:
    orders = {}
    for key, value in layout.pairs("`target` and `golden`, each with a list of ranks"):
        words = [item.text("a rank") for item in value.items()]
        if key.value not in ("target", "golden") or not all(map(str.isdecimal, words)) or len(set(words)) < len(words):
            raise key.error("expected `target` or `golden` with each rank once, as in `target: [1, 0]`")
        orders[key.value] = list(map(int, words))
    return orders


def _names(written: Written, expected: str) -> list[MappingRule]:
    return [
        MappingRule(key.value, value.text(f"the golden run's name for {key.value!r}"), key.place)
        for key, value in written.pairs(expected)
    ]


def _rows(written: Written) -> list[MappingRule]:
    rules = []
    for key, value in written.pairs("lines such as `TARGET ROW: GOLDEN ROW`"):
        unpaired = isinstance(value.value, str) and value.value.lower() in _UNPAIRED
        golden = "" if unpaired else value.text(f"the golden row for {key.value!r}, or N/A")
        rules.append(MappingRule(key.value, golden, key.place))
    return rules


def _api(item: Written) -> ApiRule:
    given = {}
    for key, value in item.pairs("an entry with `ms_api` and `pt_api`"):
        name = key.value.lower()
        if name not in _API_KEYS:
            raise key.error(f"unknown key {key.value!r}.{did_you_mean(name, _API_KEYS)} See docs/compare.md")
        given[name] = value
    for side in ("ms", "pt"):
        if f"{side}_api" not in given:
            raise item.error(f"this entry has no `{side}_api`")
    slots = {}
    for kind, section in _SLOTS.items():
        lists = [given.get(f"{side}_{kind}", item._replace(value="")) for side in ("ms", "pt")]
        ours, theirs = ([slot.text("a position or a name") for slot in listed.items()] for listed in lists)
        if len(ours) != len(theirs):
            raise lists[bool(theirs)].error(f"`ms_{kind}` has {len(ours)} items and `pt_{kind}` has {len(theirs)}")
        if ours and section:
            slots[section] = dict(zip(ours, theirs))
    target, golden = (given[key].text("an API such as `Functional.abs`") for key in ("ms_api", "pt_api"))
    return ApiRule(MappingRule(target, golden, item.place), slots)


def write_mapping(path: Path, pairing: Pairing, layout: Layout | None = None) -> None:
    """Write a pairing as a data mapping, which gives the same pairing when it is read back."""
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write("# Target row: golden row. Edit it and pass it to --data_mapping.\n")
        file.write("# N/A keeps a row unpaired; a row without a line is paired by the evidence.\n")
        if layout is not None:
            file.write(f"# The rows are those of the assembled runs: {layout.description}.\n")
            file.write(f"{_LAYOUT}:  # the order in which the ranks hold shards\n")
            file.write(f"  target: {layout.target.ranks}\n  golden: {layout.golden.ranks}\n")
        used: set[Leaf] = set()
        for call in pairing.target.dump.calls:
            partners = dict(pairing.leaves(call)) if call in pairing.partner else {}
            used.update(partners.values())
            for leaf in call.leaves:
                key, value = _scalar(leaf.row), _scalar(partners[leaf].row) if leaf in partners else "N/A"
                file.write(f"{key}: {value}\n" if len(key) < _LONGEST_PLAIN_KEY else f"? {key}\n: {value}\n")
        spare = [leaf for call in pairing.golden.dump.calls for leaf in call.leaves if leaf not in used]
        if spare:
            file.write("\n# Only in the golden run:\n")
        file.writelines(f"# {_scalar(leaf.row)}\n" for leaf in spare)


def _scalar(name: str) -> str:
    if name.replace(".", "_").isidentifier():
        return name
    escaped = json.dumps(name, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in escaped)
