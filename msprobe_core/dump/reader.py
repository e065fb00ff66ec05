"""Read one rank's folder, as written by msprobe or by any release of the peer."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from msprobe_core.dump.entries import FORMAT
from msprobe_core.dump.kernels import is_iteration, read_iteration
from msprobe_core.dump.names import other_direction
from msprobe_core.dump.records import Call, Dump
from msprobe_core.dump.stacks import source_lines
from msprobe_core.dump.writer import JOURNAL
from msprobe_core.errors import MsprobeError
from msprobe_core.io.text import read_text

_LONGEST_HEADER = 1 << 20  # bytes; a longer first line is a whole document
_LIBRARY = re.compile(r"[/\\](torch|torch_npu|mindspore|msprobe|msadapter)[/\\]")


def read_dump(path: Path) -> Dump:
    """Read a `dump.json` or `debug.json`, with the journal and the other files beside it, or a folder of kernels."""
    if is_iteration(path):
        return read_iteration(path)
    problems: list[str] = []
    journal = path.with_name(JOURNAL)
    document = _read_document(path) if path.exists() or not journal.exists() else {"data": {}}
    if journal.exists():
        _replay(journal, document)
        problems.append("the step did not end: its process was killed or is still running")
    elif document.get("complete") is False:
        lost = "; ".join(map(str, document.get("losses", [])[:3]))
        problems.append(f"records were lost ({lost})" if lost else "the step was interrupted")
    if not isinstance(version := document.get("format", FORMAT), int) or version > FORMAT:
        raise MsprobeError(f"{path} has format {version}, and this release reads format {FORMAT}. Upgrade msprobe.")
    try:
        construct = _read_optional(path.with_name("construct.json"))
        if document.get("task") == "structure":
            document["data"], document["frames"] = {name: {} for name in _children_first(construct)}, {}
        calls = _calls(document)
        by_name = {call.name: call for call in calls}
        _link(calls, by_name, construct)
        _add_stacks(by_name, _read_optional(path.with_name("stack.json")))
    except (AttributeError, TypeError, ValueError, KeyError) as error:
        raise MsprobeError(f"{path} is damaged ({error}). Copy or record it again.") from None
    document.setdefault("framework", "mindspore" if any(call.prefix == "Cell" for call in calls) else "pytorch")
    return Dump(path.parent, document, calls, problems)


def _decode(raw: bytes) -> Any:
    try:
        return msgspec.json.decode(raw)
    except msgspec.DecodeError:  # the fast parser does not know NaN and Infinity
        return json.loads(raw)


def _read_document(path: Path) -> dict[str, Any]:
    try:
        try:
            document = _read_by_lines(path) or _decode(path.read_bytes())
        except UnicodeDecodeError:
            document = json.loads(read_text(path))
    except OSError as error:
        raise MsprobeError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise MsprobeError(f"{path} is not a dump, or was cut short ({error}). Copy or record it again.") from None
    if not isinstance(document, dict) or not isinstance(document.get("data"), dict):
        raise MsprobeError(f"{path} is not a dump: it has no `data`. Give a dump.json or the folder that holds it.")
    return document


def _read_by_lines(path: Path) -> dict[str, Any] | None:
    """The writer gives each record a line, so only those with NaN or Infinity need the slow parser.

    None if the file is laid out in another way.
    """
    with path.open("rb") as lines, suppress(ValueError, TypeError):
        if not (header := lines.readline(_LONGEST_HEADER)).endswith(b",\n"):
            return None
        document = _decode(header[:-2] + b"}")
        for section, end in (("data", b"},\n"), ("frames", b"}}\n")):
            if lines.readline() != b'"%s":{\n' % section.encode():
                return None
            members = document[section] = {}
            while (line := lines.readline()).endswith(b",\n"):
                members.update(_decode(b"{%s}" % line[:-2]))
            members.update(_decode(b"{%s}" % line))
            if lines.readline() != end:
                return None
        return None if lines.read(1) else document
    return None


def _read_optional(path: Path) -> dict[str, Any]:
    try:
        content = _decode(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def _replay(journal: Path, document: dict[str, Any]) -> None:
    """Add the journal's records, up to a line that was cut short."""
    with journal.open("rb") as lines:
        for line in lines:
            try:
                section, members = _decode(line)
                (document if section == "header" else document.setdefault(section, {})).update(members)
            except (ValueError, TypeError, AttributeError, RecursionError):
                break


def _calls(document: dict[str, Any]) -> list[Call]:
    debug = document.get("level") == "debug"
    records = [Call(name, {"value": body} if debug else body) for name, body in document.pop("data").items()]
    frames = [Call(name, body, is_frame=True) for name, body in document.pop("frames", {}).items()]
    calls: list[Call] = []
    taken = 0
    for frame in frames:
        position = max(taken, frame.body["position"])
        calls += [*records[taken:position], frame]
        taken = position
    calls += records[taken:]
    for index, call in enumerate(calls):
        call.index = index
    return calls


def _link(calls: list[Call], by_name: dict[str, Call], construct: dict[str, Any]) -> None:
    latest_module: dict[str, Call] = {}
    for call in calls:
        if call.kind == "parameters_grad":
            call.forward = latest_module.get(call.name.rpartition(".parameters_grad")[0])
        elif call.is_backward and call.kind != "debug":
            call.forward = by_name.get(call.body.get("forward") or other_direction(call.name, "forward"))
            if call.forward is not None and not call.forward.is_backward:
                call.forward.backward.append(call)
        else:
            if call.kind == "module":
                latest_module[call.name.rpartition(".forward")[0]] = call
            call.parent = _parent(call, by_name, construct)
            if call.parent is not None:
                call.parent.children.append(call)
    for call in reversed(calls):
        around = call.forward or call.parent
        if around is not None and call.kind == "api" and "module" not in call.body:
            call.module = around.module
    for call in calls:
        if call.forward is not None:
            call.module = call.forward.module


def _parent_name(entry: Any) -> Any:
    return entry[0] if entry and isinstance(entry, list) else entry  # Megatron adds the micro-step


def _children_first(construct: dict[str, Any]) -> list[str]:
    """The calls of a `structure` dump, which only construct.json names, in the order of their ends."""
    children: dict[str | None, list[str]] = defaultdict(list)
    for name, entry in construct.items():
        parent = _parent_name(entry)
        children[parent if parent in construct else None].append(name)
    order, pending = [], children[None]
    while pending:
        order.append(pending.pop())
        pending += children[order[-1]]
    return order[::-1]


def _parent(call: Call, by_name: dict[str, Call], construct: dict[str, Any]) -> Call | None:
    name = call.body["parent"] if "parent" in call.body else _parent_name(construct.get(call.name))
    if name in ("optimizer", "clip_grad"):
        call.body.setdefault("region", name)
    parent = by_name.get(name) if name else None
    # A parent ends after its children; holding to that also keeps a damaged file from making a cycle.
    return parent if parent is not None and parent.index > call.index else None


def _add_stacks(by_name: dict[str, Call], stacks: dict[str, Any]) -> None:
    for key, value in stacks.items():
        grouped = bool(value) and isinstance(value[0], list)  # release 1 has a stack for each record
        names, frames = value if grouped else ([key], value or [])
        source = _source(frames)
        for name in names:
            if call := by_name.get(name):
                call.stack = frames
                call.body.setdefault("source", source)


def _source(frames: list[str]) -> str:
    sources = (source for frame in frames for source in source_lines([frame]))  # no further than the first that counts
    return next((source for source in sources if not _LIBRARY.search(source)), "")
