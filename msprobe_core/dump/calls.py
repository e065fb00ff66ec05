"""Make calls of records. A step repeats a few forms, and most tensors stand in several records: each is parsed once."""

from collections.abc import Iterator
from itertools import count, repeat
from operator import add
from typing import Any, BinaryIO, NamedTuple

import msgspec
from xxhash import xxh3_128_intdigest

from msprobe_core.dump.entries import Entry
from msprobe_core.dump.forms import take_apart
from msprobe_core.dump.index import BETWEEN_LINES, Columns, Head, StaleIndex, Stretch
from msprobe_core.dump.names import Kind, parse_name
from msprobe_core.dump.parser import Damaged, Parser, decode
from msprobe_core.dump.records import HOLE, NO_TENSOR, Call, Leaf
from msprobe_core.dump.schema import Plain, Record, Tensor

_MOST_FORMS = 1 << 14  # whose keys are kept
_HOLES = repeat(msgspec.msgpack.Ext(0, b""))
_exact_bytes = msgspec.msgpack.Encoder().encode  # JSON would spell NaN, Infinity and null alike
_OWN_KEYS = {
    "forward": {"module", "parent", "position"},
    "backward": {"forward", "position"},
    "parameters_grad": {"position"},
}
"""For each role of a record, those of its own keys that a `Call` can hold."""


class _Form(NamedTuple):
    record: Record
    role: str
    has_nulls: bool
    sections: list[str]
    paths: list[str]
    numbers: list[int]
    """For each leaf, the number of its tensor in the record; -1 for a plain value."""
    plains: list[Plain | None]
    are_tensors: list[bool]


_Named = tuple[str, str, Kind, str, str, int, bool, str, str | None, int | None]
"""A record's role, its name, and the fields of its `Call` from `kind` to `position`."""


class CallReader:
    """The dumps that one reader reads share their equal forms, names and tensors. It holds on to all of them."""

    def __init__(self) -> None:
        self.parser = Parser()
        self._forms: dict[tuple[Any, ...], _Form | None] = {}
        self._tensors: dict[int, Tensor] = {}
        self._stretches: dict[int, list[_Named]] = {}
        """By a digest of their heads, as the tensors are by one of their entries."""

    def call(self, name: str, body: Entry, is_frame: bool) -> Call:
        try:
            own, hollow, entries = take_apart(name, body, _HOLES)
            named = self._named(_head(name, own))
            if form := self._form(named, body, own, hollow):
                return _call(form, named, is_frame, list(map(self._tensor_of_entry, entries)))
        except (Damaged, ValueError, TypeError, AttributeError, OverflowError):
            pass  # the parser names the place of the damage, if it is one
        return Call.of(name, self.parser.record(name, body), is_frame)

    def indexed_calls(self, file: BinaryIO, stretches: list[Stretch], is_frame: bool) -> Iterator[list[Call]]:
        """Those of each stretch of a section, at whose first line `file` stands."""
        forms: list[_Form | None] = []
        counts: list[int] = []
        tensors: list[Tensor] = []
        for stretch in stretches:
            if forms and file.read(len(BETWEEN_LINES)) != BETWEEN_LINES:
                raise StaleIndex
            text, columns = stretch.read(file)
            counts += columns.tensor_counts
            tensors += self._new_tensors(text, columns)
            given, end, calls = list(map(tensors.__getitem__, columns.tensors)), 0, []
            lines: list[bytes] = []
            for place, (number, named) in enumerate(zip(columns.forms, self._all_named(stretch), strict=True)):
                if number == len(forms):
                    lines = lines or text.split(BETWEEN_LINES)
                    forms.append(self._form_of_line(lines[place], named, counts[number]))
                form, start, end = forms[number], end, end + counts[number]
                if form is not None and form.role == named[0]:
                    calls.append(_call(form, named, is_frame, given[start:end]))
                else:
                    lines = lines or text.split(BETWEEN_LINES)
                    calls.append(self.call(*_member(lines[place]), is_frame))
            yield calls

    def _all_named(self, stretch: Stretch) -> list[_Named]:
        digest = xxh3_128_intdigest(stretch.heads)
        if digest not in self._stretches:
            self._stretches[digest] = list(map(self._named, stretch.read_heads()))
        return self._stretches[digest]

    def _named(self, head: Head) -> _Named:
        name, module, link, position = head
        parsed, shared = parse_name(name), self.parser.texts.setdefault
        kind, is_backward = parsed.kind, parsed.backward
        role = kind if kind in ("parameters_grad", "debug") else "backward" if is_backward else "forward"
        if module is None:
            module = parsed.path
        name, module, link = shared(name, name), shared(module, module), link and shared(link, link)
        return role, name, kind, parsed.prefix, parsed.op, parsed.number, is_backward, module, link, position

    def _new_tensors(self, text: bytes, columns: Columns) -> list[Tensor]:
        spans = map(slice, columns.tensor_starts, map(add, columns.tensor_starts, columns.tensor_lengths))
        entries = list(map(text.__getitem__, spans))
        known, tensors = self._tensors, []
        for digest, entry in zip(map(xxh3_128_intdigest, entries), entries):
            tensor = known.get(digest)
            if tensor is None:
                tensor = known[digest] = self.parser.tensor_of_text(entry)
            tensors.append(tensor)
        return tensors

    def _tensor_of_entry(self, entry: Entry) -> Tensor:
        digest = xxh3_128_intdigest(_exact_bytes(entry))
        return self._tensors.get(digest) or self._tensors.setdefault(digest, self.parser.tensor(entry, ""))

    def _form_of_line(self, line: bytes, named: _Named, tensor_count: int) -> _Form | None:
        """The index also counts the tensors that are no leaves, such as a quantised layer's."""
        name, body = _member(line)
        own, hollow, entries = take_apart(name, body, _HOLES)
        if len(entries) != tensor_count or self._named(_head(name, own)) != named:
            return None
        return self._form(named, body, own, hollow)

    def _form(self, named: _Named, body: Entry, own: Entry, hollow: Entry) -> _Form | None:
        role, name = named[:2]
        key = (_exact_bytes(hollow), role, *own)
        if key not in self._forms:
            if len(self._forms) == _MOST_FORMS:
                self._forms.clear()
            is_usual = role in _OWN_KEYS and own.keys() <= _OWN_KEYS[role]
            self._forms[key] = self._new_form(name, role, body) if is_usual else None
        return self._forms[key]

    def _new_form(self, name: str, role: str, body: Entry) -> _Form | None:
        """The parser gets numbered stand-ins. None unless each becomes a leaf."""
        stand_ins = ({"type": HOLE, "dtype": "", "shape": [], "sketch": number} for number in count())
        own, hollow, entries = take_apart(name, body, stand_ins)
        names = {key: 0 if key == "position" else HOLE for key in own}
        call = Call.of(name, self.parser.record(name, names | hollow))
        leaves, call.leaves = call.leaves, ()  # they refer to the call, and a worker collects no cycles
        if sum(leaf.is_tensor for leaf in leaves) != len(entries):
            return None
        return _Form(
            call.form,
            role,
            call.has_nulls,
            [leaf.section for leaf in leaves],
            [leaf.path for leaf in leaves],
            [leaf.tensor.sketch or 0 if leaf.is_tensor else -1 for leaf in leaves],
            [leaf.plain for leaf in leaves],
            [leaf.is_tensor for leaf in leaves],
        )


def _call(form: _Form, named: _Named, is_frame: bool, tensors: list[Tensor]) -> Call:
    record, _, has_nulls, sections, paths, numbers, plains, are_tensors = form
    _, name, kind, prefix, op, number, is_backward, module, link, position = named
    call = Call(name, record, is_frame, kind, prefix, op, number, is_backward, module, link, position, has_nulls)
    tensors.append(NO_TENSOR)
    given = map(tensors.__getitem__, numbers)
    call.leaves = tuple(map(Leaf, repeat(call), sections, paths, given, plains, are_tensors))
    return call


def _head(name: str, own: Entry) -> Head:
    return name, own.get("module"), own.get("parent", own.get("forward")), own.get("position")


def _member(line: bytes) -> tuple[str, Entry]:
    ((name, body),) = decode(b"{%b}" % line).items()
    return name, body
