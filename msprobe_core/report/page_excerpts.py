"""What one step of one rank hands to the page, across a process boundary."""

import json
from collections.abc import Mapping
from pathlib import Path

import msgspec

from msprobe_core.dump.model import Dump
from msprobe_core.report.page_causes import Context

Place = tuple[int, int]
"""A step and a rank."""

_BUDGET = 15 << 20  # in base 64 this is 20 MB, which mail and issue trackers still take


class Excerpt(msgspec.Struct):
    runs: list[tuple[str, str]]
    """The folder of each dump, and how it was recorded."""
    contexts: dict[str, Context]
    table: bytes


def encode(excerpt: Excerpt) -> bytes:
    try:
        return msgspec.msgpack.encode(excerpt)
    except UnicodeEncodeError:  # half of a surrogate pair in a name or a path
        text = json.dumps(msgspec.to_builtins(excerpt), ensure_ascii=False).encode(errors="replace")
        return msgspec.msgpack.encode(msgspec.json.decode(text, type=Excerpt))


def decode(raw: bytes) -> Excerpt:
    return msgspec.msgpack.decode(raw, type=Excerpt)


def label(dump: Dump) -> tuple[str, str]:
    folder = dump.folder.parent.parent if dump.folder.parent.name.startswith("step") else dump.folder
    framework = {"pytorch": "PyTorch", "mindspore": "MindSpore", "mindtorch": "MindTorch"}.get(dump.framework)
    how = (framework or dump.framework, dump.header.get("task"), dump.level and f"level {dump.level}")
    return str(folder).removeprefix(f"{Path.cwd()}/"), ", ".join(str(word) for word in how if word)


def within_budget(excerpts: Mapping[Place, Excerpt]) -> dict[Place, bytes]:
    """The tables of as many of the first excerpts as a page can hold, and at least one."""
    tables: dict[Place, bytes] = {}
    size = 0
    for place, excerpt in excerpts.items():
        size += len(excerpt.table)
        if tables and size > _BUDGET:
            break
        tables[place] = excerpt.table
    return tables
