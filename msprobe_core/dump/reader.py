"""Read one rank's folder, as written by msprobe or by any release of mindstudio-probe."""

import re
import zlib
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from msprobe_core.dump.calls import CallReader
from msprobe_core.dump.entries import FORMAT, Entry
from msprobe_core.dump.index import BETWEEN_LINES, INDEX_FILE, SECTION_ENDS, DumpIndex, StaleIndex, section_start
from msprobe_core.dump.kernels import is_iteration, read_iteration
from msprobe_core.dump.members import MemberReader, NotJson
from msprobe_core.dump.names import ACCUMULATED, other_direction
from msprobe_core.dump.parser import DEEPEST, Damaged, convert, decode
from msprobe_core.dump.records import Call, Dump, Header
from msprobe_core.dump.stacks import source_lines
from msprobe_core.dump.staleness import stale_reason
from msprobe_core.dump.writer import JOURNAL
from msprobe_core.errors import MsprobeError
from msprobe_core.io.text import NotText, read_text

LARGEST_FILE = 2 << 30  # bytes of JSON: over a million records in one step of one rank
_LONGEST_HEADER = 1 << 20  # bytes; a longer first line is a whole document
_Construct = Callable[[], dict[str, Any]]
"""Gives construct.json, which only records that do not name their parents need."""
_CONTENT_ERRORS = (AttributeError, TypeError, ValueError, LookupError, OverflowError)
_LIBRARY = re.compile(r"[/\\](torch|torch_npu|mindspore|msprobe|msadapter)[/\\]")


def read_dump(path: Path, reader: CallReader | None = None) -> Dump:
    """Read a `dump.json` or `debug.json`, with the journal and the other files beside it, or a folder of kernels.

    Dumps that are read with one `reader` share all that is equal in them.
    """
    try:
        for file in (path, *map(path.with_name, (JOURNAL, "stack.json", "construct.json"))):
            _check_file(file)
        return read_iteration(path) if is_iteration(path) else _read(path, reader or CallReader())
    except MsprobeError:
        raise
    except RecursionError:
        reason = f"it nests more than {DEEPEST} levels deep"
    except Damaged as error:
        reason = str(error)
    except _CONTENT_ERRORS as error:
        reason = f"{error!r:.200}"
    except OSError as error:
        raise MsprobeError(f"Cannot read {error.filename or path}: {error.strerror}. Check its permissions.") from None
    raise MsprobeError(f"{path} is damaged: {reason}. Copy or record it again.")


def _check_file(file: Path) -> None:
    if file.is_file() and file.stat().st_size > LARGEST_FILE:
        raise MsprobeError(
            f"{file} is larger than {LARGEST_FILE >> 30} GiB, the limit for one step of one rank."
            " Record less of the step, with `scope` or `list`."
        )
    if file.exists() and not (file.is_file() or file.is_dir()):  # reading a pipe or a device may never end
        raise Damaged(f"{file.name} is not a plain file")


class _Document:
    """Parses each record as it is added, so that its JSON can be freed."""

    def __init__(self, path: Path, reader: CallReader) -> None:
        self.header: Entry = {}
        self.calls: dict[str, dict[str, Call]] = {"data": {}, "frames": {}}
        self._path, self._reader = path, reader

    def add(self, section: str, members: Entry) -> None:
        if section == "header":
            self.header.update(members)
            if not isinstance(version := members.get("format", FORMAT), int) or version > FORMAT:
                raise MsprobeError(
                    f"{self._path} has format {version}, and this release reads format {FORMAT}. Upgrade msprobe."
                )
        elif section == "data" and self.header.get("level") == "debug":
            for name, body in members.items():
                self.calls[section][name] = Call.of(name, self._reader.parser.record(name, body, is_variable=True))
        elif section in self.calls:
            for name, body in members.items():
                call = self._reader.call(name, body, section == "frames")
                self.calls[section][call.name] = call


def _read(path: Path, reader: CallReader) -> Dump:
    problems: list[str] = []
    journal = path.with_name(JOURNAL)
    document = _read_document(path, reader) if path.exists() or not journal.exists() else _Document(path, reader)
    if journal.exists():
        _replay(journal, document)
        problems.append("the step did not end: its process was killed or is still running")
    elif document.header.get("complete") is False:
        lost = "; ".join(map(str, document.header.get("losses", [])[:3]))
        problems.append(f"records were lost ({lost})" if lost else "the step was interrupted")
    construct = cache(partial(_read_optional, path.with_name("construct.json")))
    if document.header.get("task") == "structure":
        document.calls = {"data": {name: Call.of(name) for name in _children_first(construct())}, "frames": {}}
    frames = document.calls["frames"]
    accumulated = [frames.pop(name) for name in list(frames) if name.split(".")[-2:-1] == [ACCUMULATED]]
    calls = _in_order(**document.calls)
    by_name = {call.name: call for call in calls}
    _link(calls, by_name, construct)
    _add_stacks(by_name, _read_optional(path.with_name("stack.json")))
    if "framework" not in document.header:
        document.header["framework"] = "mindspore" if any(call.prefix == "Cell" for call in calls) else "pytorch"
    header = convert(document.header, Header, "header")
    _check(calls, header)
    if stale := stale_reason(path, header.started):
        problems.append(stale)
    return Dump(path.parent, header, calls, problems, accumulated=accumulated)


def _read_document(path: Path, reader: CallReader) -> _Document:
    try:
        return _read_with_index(path, reader) or _read_members(path, reader)
    except NotText:
        raise MsprobeError(f"{path} is not a dump: it is not text. Give a dump.json or its folder.") from None
    except NotJson as error:
        raise MsprobeError(f"{path} is not a dump, or was cut short ({error}). Copy or record it again.") from None


def _read_members(path: Path, reader: CallReader) -> _Document:
    document, source = _Document(path, reader), MemberReader(read_text(path))
    waiting: list[tuple[str, Entry]] = []
    for section, key, value in source.members(document.calls):
        if section is None:
            document.add("header", {key: value})
        elif "level" in document.header and not waiting:
            document.add(section, {key: value})
        else:  # the level says whether the records are saved variables
            waiting.append((section, {key: value}))
    if "data" not in source.sections:
        raise MsprobeError(f"{path} is not a dump: it has no `data`. Give a dump.json or the folder that holds it.")
    if "frames" in document.header:
        raise Damaged("its `frames` are not an object")
    for section, members in waiting:
        document.add(section, members)
    return document


def _read_with_index(path: Path, reader: CallReader) -> _Document | None:
    """None unless there is an index, and every byte after the header is as it says."""
    document, index_file = _Document(path, reader), path.with_name(INDEX_FILE)
    try:
        if not index_file.is_file() or index_file.stat().st_size > LARGEST_FILE:
            return None
        index = msgspec.msgpack.decode(index_file.read_bytes(), type=DumpIndex)
        with path.open("rb") as file:
            if not (header := file.readline(_LONGEST_HEADER)).endswith(BETWEEN_LINES):
                return None
            document.add("header", decode(header.removesuffix(BETWEEN_LINES) + b"}"))
            if document.header.get("level") in ("debug", None) or document.header.keys() & document.calls:
                return None
            for section, stretches in (("data", index.data), ("frames", index.frames)):
                if file.read(len(start := section_start(section))) != start:
                    return None
                if not all(0 < stretch.size <= LARGEST_FILE for stretch in stretches):
                    return None
                for calls in reader.indexed_calls(file, stretches, section == "frames"):
                    document.calls[section].update([(call.name, call) for call in calls])
                if file.read(len(SECTION_ENDS[section])) != SECTION_ENDS[section]:
                    return None
            return None if file.read(1) else document
    except (StaleIndex, Damaged, OSError, zlib.error, RecursionError, *_CONTENT_ERRORS):
        return None


def _read_optional(path: Path) -> dict[str, Any]:
    try:
        content = decode(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def _replay(journal: Path, document: _Document) -> None:
    """Add the journal's records, up to a line that was cut short."""
    with journal.open("rb") as lines:
        for line in lines:
            try:
                document.add(*decode(line))
            except (ValueError, TypeError, AttributeError, RecursionError):
                break


def _in_order(data: dict[str, Call], frames: dict[str, Call]) -> list[Call]:
    records = list(data.values())
    calls: list[Call] = []
    taken = 0
    for name, frame in frames.items():
        if frame.position is None:
            raise Damaged(f"the frame {name} has no position")
        position = max(taken, frame.position)
        calls += records[taken:position]
        if not frame.form.skipped:
            calls.append(frame)
        taken = position
    calls += records[taken:]
    for index, call in enumerate(calls):
        call.index = index
    return calls


def _link(calls: list[Call], by_name: dict[str, Call], construct: _Construct) -> None:
    latest_module: dict[str, Call] = {}
    children: dict[Call, list[Call]] = defaultdict(list)
    for call in calls:
        if call.kind == "parameters_grad":
            call.forward = latest_module.get(call.name.rpartition(".parameters_grad")[0])
        elif call.is_backward and call.kind != "debug":
            call.forward = by_name.get(call.link or other_direction(call.name, "forward"))
            if call.forward is not None and not call.forward.is_backward:
                call.forward.backward += (call,)
        else:
            if call.kind == "module":
                latest_module[call.name.rpartition(".forward")[0]] = call
            call.parent = _parent(call, by_name, construct)
            if call.parent is not None:
                children[call.parent].append(call)
    for parent, inside in children.items():
        parent.children = tuple(inside)
    for call in reversed(calls):
        around = call.forward or call.parent
        if around is not None and call.kind == "api" and call.form.module is None:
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


def _parent(call: Call, by_name: dict[str, Call], construct: _Construct) -> Call | None:
    name = call.link
    if call.form.parent is msgspec.UNSET and call.kind != "optimizer":
        name = _parent_name(construct().get(call.name))
    if name in ("optimizer", "clip_grad") and call.region is None:
        call.form = replace(call.form, region=name)
    parent = by_name.get(name) if name else None
    # A parent ends after its children; holding to that also keeps a damaged file from making a cycle.
    return parent if parent is not None and parent.index > call.index else None


def _add_stacks(by_name: dict[str, Call], stacks: dict[str, Any]) -> None:
    for key, value in stacks.items():
        grouped = bool(value) and isinstance(value[0], list)  # release 1 has a stack for each record
        names, frames = value if grouped else ([key], value or [])
        source = _source(convert(frames, list[str], "stack.json"))
        for name in names:
            if call := by_name.get(name):
                call.stack = frames
                if call.form.source is None:
                    call.form = replace(call.form, source=source)


def _check(calls: list[Call], header: Header) -> None:
    """What the parser cannot see in one record alone."""
    depths: dict[Call | None, int] = {None: 0}
    checked: set[int] = set()
    for call in reversed(calls):
        if call.children:
            depths[call] = depths[call.parent] + 1
        if call.kind == "debug" and header.level != "debug":
            raise Damaged(f"{call.name[:200]} is not the name of a record")
        if (owners := call.form.gradient_of) is not None and id(call.form) not in checked:
            checked.add(id(call.form))
            for leaf in call.leaves:
                place = leaf.path.partition(".")[2]
                if not place.isdecimal() or int(place) >= len((owners or {}).get(leaf.section, ())):
                    raise Damaged(f"the `gradient_of` of {call.name} does not fit its gradients")
    if max(depths.values()) >= DEEPEST:
        raise RecursionError


def _source(frames: list[str]) -> str:
    sources = (source for frame in frames for source in source_lines([frame]))  # lazy: later frames are not parsed
    return next((source for source in sources if not _LIBRARY.search(source)), "")
