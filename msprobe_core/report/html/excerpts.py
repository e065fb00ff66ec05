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

    folder: str
    framework: str
    recording: str


class Excerpt(msgspec.Struct):
    runs: list[Label]
    contexts: dict[str, CauseContext]
    table: bytes


def encode(excerpt: Excerpt) -> bytes:
    try:
        return msgspec.msgpack.encode(excerpt)
    except UnicodeEncodeError:  # half of a surrogate pair in a name or a path
        text = json.dumps(msgspec.to_builtins(excerpt), ensure_ascii=False).encode(errors="replace")
        return msgspec.msgpack.encode(msgspec.json.decode(text, type=Excerpt))


def decode(raw: bytes) -> Excerpt:
    return msgspec.msgpack.decode(raw, type=Excerpt)


def label(dump: Dump) -> Label:
    folder = dump.folder.parent.parent if dump.folder.parent.name.startswith("step") else dump.folder
    recording = (dump.header.task, dump.level and f"level {dump.level}")
    return Label(
        portable_path(folder),
        _FRAMEWORKS.get(dump.framework, dump.framework),
        ", ".join(str(word) for word in recording if word),
    )


def within_budget(tables: Mapping[Place, bytes]) -> dict[Place, bytes]:
    """As many of the first tables as a page can hold, and at least one."""
    kept: dict[Place, bytes] = {}
    size = 0
    for place, table in tables.items():
        size += len(table)
        if kept and size > _BUDGET:
            break
        kept[place] = table
    return kept
