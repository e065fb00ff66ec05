"""What one step of one rank hands to the page, and how many of them a page holds."""

import json
from collections.abc import Mapping

import msgspec

from msprobe_core.dump.records import Dump
from msprobe_core.io.portable_paths import portable_path
from msprobe_core.report.html.cause_details import CauseContext

Place = tuple[int, int]
"""A step and a rank."""

_BUDGET = 15 << 20  # in base 64 this is 20 MB, which mail and issue trackers still take
_FRAMEWORKS = {"pytorch": "PyTorch", "mindspore": "MindSpore", "mindtorch": "MindTorch"}


class Label(msgspec.Struct):
    """How the page names a run."""

    name: str
    """Its folder, or the model of an experiment."""
    framework: str
    recording: str
    is_isolated: bool


class Excerpt(msgspec.Struct):
    runs: list[Label]
    contexts: dict[str, CauseContext]
    table: bytes
    pictures: bytes


def encode(excerpt: Excerpt) -> bytes:
    try:
        return msgspec.msgpack.encode(excerpt)
    except UnicodeEncodeError:  # half of a surrogate pair in a name or a path
        text = json.dumps(msgspec.to_builtins(excerpt), ensure_ascii=False).encode(errors="replace")
        return msgspec.msgpack.encode(msgspec.json.decode(text, type=Excerpt))


def decode(raw: bytes) -> Excerpt:
    return msgspec.msgpack.decode(raw, type=Excerpt)


def label(dump: Dump, level: str = "") -> Label:
    """`level` is that of the recording, where the dump was assembled from it."""
    level = level or dump.level
    folder = dump.folder.parent.parent if dump.folder.parent.name.startswith("step") else dump.folder
    recording = (dump.header.task, level and f"level {level}")
    return Label(
        portable_path(folder),
        _FRAMEWORKS.get(dump.framework, dump.framework),
        ", ".join(str(word) for word in recording if word),
        bool(dump.header.isolated),
    )


def is_full(tables: Mapping[Place, bytes]) -> bool:
    return sum(map(len, tables.values())) > _BUDGET


def within_budget(tables: Mapping[Place, bytes], taken: int = 0) -> dict[Place, bytes]:
    """As many of the first tables as a page can hold beside `taken` bytes, and at least one."""
    kept: dict[Place, bytes] = {}
    size = taken
    for place, table in tables.items():
        size += len(table)
        if kept and size > _BUDGET:
            break
        kept[place] = table
    return kept
