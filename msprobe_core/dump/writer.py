"""Write the records of one step of one rank: to a journal while it is open, then to the final files."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from msprobe_core.dump.entries import FORMAT, Entry, encodable
from msprobe_core.dump.index import BETWEEN_LINES, INDEX_FILE, SECTION_ENDS, DumpIndex, section_start
from msprobe_core.dump.tape import Tape
from msprobe_core.dump.tensors.blocks import BlockWriter
from msprobe_core.dump.tensors.store import TENSOR_FOLDER
from msprobe_core.io.atomic import replacing
from msprobe_core.io.free_text import describe_error
from msprobe_core.io.portable_paths import portable_path

JOURNAL = "journal.jsonl"
_LINE_STARTS = {"data": b'["data",{', "frames": b'["frames",{'}
_LINE_END = b"}]\n"
_BUFFER = 1 << 20  # bytes
_MOST_LOSSES = 100  # listed by name; a full disk would otherwise list every record
_LONGEST_LOSS = 500  # characters
_ENCODING_ERRORS = (TypeError, ValueError, OverflowError)


class StepWriter:
    """The journal has one `["section", {key: value}]` a line; `publish` joins the same bytes into dump.json."""

    def __init__(self, folder: Path, header: dict[str, Any], extra_info: bool = True) -> None:
        self.folder = folder
        self.losses: list[str] = []
        """What could not be recorded. Any loss marks the dump as incomplete."""
        self.header = {**header, "format": FORMAT}
        self.blocks = BlockWriter(folder)
        self._extra_info = extra_info
        encoder = msgspec.json.Encoder()
        self._encode, self._encode_lines = encoder.encode, encoder.encode_lines
        self._tapes = self._new_tapes()
        self.unwritten: list[tuple[str, dict[str, Any]]] = []
        """The lines that the journal lacks."""
        self._parents: dict[str, str | None] = {}
        self._stacks: dict[int, tuple[list[str], list[str]]] = {}
        self._count = 0
        self._journal: BinaryIO | None = None
        self._lock = threading.Lock()

    def add(self, name: str, body: Entry, parent: str | None = None) -> None:
        """Add a record. `body` may be filled in until the next flush; `parent` is its parent in construct.json."""
        self._count += 1
        self.unwritten.append(("data", {name: body}))
        self._parents[name] = parent

    def add_frame(self, name: str, body: Entry) -> None:
        """Add a call that has no record in `data`: the root, an optimizer step, a module left out."""
        body["position"] = self._count
        self.unwritten.append(("frames", {name: body}))

    def add_structure(self, name: str, parent: str | None) -> None:
        self._parents[name] = parent

    def add_stack(self, name: str, number: int, frames: list[str]) -> None:
        if number not in self._stacks:
            self._stacks[number] = ([], frames)
        self._stacks[number][0].append(name)

    def lose(self, what: str) -> None:
        if len(self.losses) < _MOST_LOSSES:
            self.losses.append(encodable(what[:_LONGEST_LOSS]))

    def discard(self) -> None:
        """Let go of the records. Hooks on a graph that the program keeps may hold this writer for long."""
        self._tapes, self.unwritten, self._parents, self._stacks = self._new_tapes(), [], {}, {}
        self._close_files()
        self.blocks = BlockWriter(self.folder)

    def flush(self) -> None:
        """Hand the new records to the operating system, where they survive the death of this process."""
        with self._lock:
            text = self._encode_unwritten()
            if self._journal is None:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._journal = (self.folder / JOURNAL).open("ab", buffering=0)
                text = self._encode_lines([("header", self.header)]) + text
            try:
                self.blocks.flush()  # first, so that no record in the journal lacks its blocks
            finally:
                while text:  # a write falls short as the disk fills, and the next one says why
                    text = text[self._journal.write(text) :]

    def publish(self, complete: bool = True) -> None:
        """Write the final files and drop the journal. More records may follow, and another `publish`."""
        with self._lock:
            self._encode_unwritten()
            for tape in self._tapes.values():
                tape.end_stretch()
            self.folder.mkdir(parents=True, exist_ok=True)
            debug = self.header["level"] == "debug"
            self._close_files()
            # The records come first, since room may be short. The journal marks the step as open until all is there.
            self._write("debug.json" if debug else "dump.json", self._document(complete))
            if self._extra_info and not debug:
                self._write("construct.json", [self._encode({} if self.header["level"] == "L1" else self._parents)])
                self._write("stack.json", [self._encode(self._distinct_stacks())])
            (self.folder / JOURNAL).unlink(missing_ok=True)
            data, frames = (tape.stretches for tape in self._tapes.values())
            if data is not None and frames is not None:
                with suppress(OSError):  # the dump is whole without it
                    self._write(INDEX_FILE, [msgspec.msgpack.encode(DumpIndex(data, frames))])

    def _new_tapes(self) -> dict[str, Tape]:
        return {section: Tape(is_indexed=self.header["level"] != "debug") for section in SECTION_ENDS}

    def _distinct_stacks(self) -> dict[int, tuple[list[str], tuple[str, ...]]]:
        """The calls of one line have one stack."""
        names: dict[tuple[str, ...], list[str]] = {}
        for own, frames in self._stacks.values():
            names.setdefault(tuple(frames), []).extend(own)
        return dict(enumerate(zip(names.values(), names)))

    def _close_files(self) -> None:
        journal, self._journal = self._journal, None
        if journal is not None:
            journal.close()
        self.blocks.close()

    def _encode_unwritten(self) -> bytes:
        lines = self.unwritten[:]
        del self.unwritten[: len(lines)]  # another thread may have added more by now
        return b"".join([self._encode_section(section, list(run)) for section, run in groupby(lines, itemgetter(0))])

    def _encode_section(self, section: str, lines: list[tuple[str, dict[str, Any]]]) -> bytes:
        try:
            text = self._encode_lines(lines)
        except _ENCODING_ERRORS:
            text = self._encode_lines(list(filter(self._can_encode, lines)))
        if text:
            start = _LINE_STARTS[section]
            members = text[len(start) : -len(_LINE_END)].replace(_LINE_END + start, BETWEEN_LINES)
            self._tapes[section].add(members, len(lines))
        return text

    def _can_encode(self, line: tuple[str, dict[str, Any]]) -> bool:
        try:
            return bool(self._encode(line))
        except _ENCODING_ERRORS as error:
            self.lose(f"{next(iter(line[1]))}: {describe_error(error)}")
            return False

    def _document(self, complete: bool) -> Iterable[bytes]:
        tensors = self.folder / TENSOR_FOLDER
        header = {
            **self.header,
            "dump_data_dir": encodable(portable_path(tensors)) if tensors.is_dir() else None,
            "complete": complete and not self.losses,
            "losses": self.losses,
        }
        yield self._encode(header)[:-1] + BETWEEN_LINES
        for section, tape in self._tapes.items():
            yield section_start(section)
            for place, text in enumerate(tape.texts):
                yield from (BETWEEN_LINES, text) if place else (text,)
            yield SECTION_ENDS[section]

    def _write(self, name: str, parts: Iterable[bytes]) -> None:
        with replacing(self.folder / name) as partial, partial.open("wb", _BUFFER) as file:
            file.writelines(parts)
