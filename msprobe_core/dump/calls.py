"""Make calls of records. A step repeats a few forms, and most tensors stand in several records: each is parsed once."""

from collections.abc import Iterator
from itertools import count, repeat
from operator import add
from typing import Any, BinaryIO, NamedTuple

import msgspec
from xxhash import xxh3_128_intdigest

from msprobe_core.dump.entries import Entry
from msprobe_core.dump.forms import take_apart
from msprobe_core.dump.index import BETWEEN_LINES, Columns, StaleIndex, Stretch
from msprobe_core.dump.names import parse_name
from msprobe_core.dump.parser import Damaged, Parser, decode
from msprobe_core.dump.records import HOLE, NO_TENSOR, Call, Leaf
from msprobe_core.dump.schema import Plain, Record, Tensor

_MOST_FORMS = 1 << 14  # whose keys are kept
_HOLES = repeat(msgspec.msgpack.Ext(0, b""))
_exact_bytes = msgspec.msgpack.Encoder().encode  # JSON would spell NaN, Infinity and null alike


class _Form(NamedTuple):
    record: Record
    is_backward: bool
    holds_gradients: bool
    has_nulls: bool
    tensor_count: int
    sections: list[str]
    paths: list[str]
    numbers: list[int]
    """For each leaf, the number of its tensor in the record; -1 for a plain value."""
    plains: list[Plain | None]
    are_tensors: list[bool]


class CallReader:
    """The dumps that one reader reads share their equal forms, names and tensors. It holds on to all of them."""

    def __init__(self) -> None:
        self.parser = Parser()
        self._forms: dict[tuple[Any, ...], _Form | None] = {}
        self._tensors: dict[int, Tensor] = {}
        """By a digest of the entry."""

    def call(self, name: str, body: Entry, is_frame: bool) -> Call:
        try:
            own, hollow, entries = take_apart(name, body, _HOLES)
            if form := self._form(name, body, own, hollow):
                link = own.get("parent", own.get("forward"))
                tensors = list(map(self._tensor_of_entry, entries))
                return self._call(form, name, own.get("module"), link, own.get("position"), is_frame, tensors)
        except (Damaged, ValueError, TypeError, AttributeError, OverflowError):
            pass  # the parser names the place of the damage, if it is one
        return Call.of(name, self.parser.record(name, body), is_frame)

    def indexed_calls(self, file: BinaryIO, stretches: list[Stretch], is_frame: bool) -> Iterator[list[Call]]:
        """Those of each stretch of a section, at whose first line `file` stands."""
        forms: list[_Form] = []
        tensors: list[Tensor] = []
        for place, stretch in enumerate(stretches):
            if place and file.read(len(BETWEEN_LINES)) != BETWEEN_LINES:
                raise StaleIndex
            text, columns = stretch.read(file)
            forms += [self._form_of_line(text[start:end], holes) for start, end, holes in columns.new_forms]
            tensors += self._new_tensors(text, columns)
            given, end, calls = list(map(tensors.__getitem__, columns.tensors)), 0, []
            records = zip(columns.forms, columns.names, columns.modules, columns.links, columns.positions, strict=True)
            for number, name, module, link, position in records:
                form = forms[number]
                start, end = end, end + form.tensor_count
                calls.append(self._call(form, name, module, link, position, is_frame, given[start:end]))
            yield calls

    def _call(
        self,
        form: _Form,
        name: str,
        module: str | None,
        link: str | None,
        position: int | None,
        is_frame: bool,
        tensors: list[Tensor],
    ) -> Call:
        record, is_backward, holds_gradients, has_nulls, _, sections, paths, numbers, plains, are_tensors = form
        parsed, shared = parse_name(name), self.parser.texts.setdefault
        if parsed.backward is not is_backward or (parsed.kind == "parameters_grad") is not holds_gradients:
            raise StaleIndex  # the same keys mean something else under this name
        if module is None:
            module = parsed.path
        call = Call(
            shared(name, name),
            record,
            is_frame,
            parsed.kind,
            parsed.prefix,
            parsed.op,
            parsed.number,
            is_backward,
            shared(module, module),
            link and shared(link, link),
            position,
            has_nulls,
        )
        tensors.append(NO_TENSOR)
        given = map(tensors.__getitem__, numbers)
        call.leaves = tuple(map(Leaf, repeat(call), sections, paths, given, plains, are_tensors))
        return call

    def _new_tensors(self, text: bytes, columns: Columns) -> list[Tensor]:
        spans = map(slice, columns.tensor_starts, map(add, columns.tensor_starts, columns.tensor_lengths))
        entries = list(map(text.__getitem__, spans))
        known, digests = self._tensors, list(map(xxh3_128_intdigest, entries))
        new = {digest: entry for digest, entry in zip(digests, entries) if digest not in known}
        known.update(zip(new, self.parser.tensors(new.values())))
        return list(map(known.__getitem__, digests))

    def _tensor_of_entry(self, entry: Entry) -> Tensor:
        digest = xxh3_128_intdigest(_exact_bytes(entry))
        return self._tensors.get(digest) or self._tensors.setdefault(digest, self.parser.tensor(entry, ""))

    def _form_of_line(self, line: bytes, holes: int) -> _Form:
        ((name, body),) = decode(b"{%b}" % line).items()
        own, hollow, entries = take_apart(name, body, _HOLES)
        form = self._form(name, body, own, hollow)
        if form is None or len(own) + len(entries) != holes:
            raise StaleIndex
        return form

    def _form(self, name: str, body: Entry, own: Entry, hollow: Entry) -> _Form | None:
        parsed = parse_name(name)
        key = (_exact_bytes(hollow), parsed.kind, parsed.backward, *own)
        if key not in self._forms:
            if len(self._forms) == _MOST_FORMS:
                self._forms.clear()
            self._forms[key] = self._new_form(name, body)
        return self._forms[key]

    def _new_form(self, name: str, body: Entry) -> _Form | None:
        """The parser gets numbered stand-ins. None unless a call can give its record back from its names and leaves."""
        stand_ins = ({"type": HOLE, "dtype": "", "shape": [], "sketch": number} for number in count())
        own, hollow, entries = take_apart(name, body, stand_ins)
        names = {key: 0 if key == "position" else HOLE for key in own}
        call = Call.of(name, self.parser.record(name, names | hollow))
        leaves, call.leaves = call.leaves, ()  # they refer to the call, and a worker collects no cycles
        numbers = [leaf.tensor.sketch or 0 if leaf.is_tensor else -1 for leaf in leaves]
        if call.kind == "parameters_grad":
            kept = {"position"}
        else:
            kept = {"position", "forward"} if call.is_backward else {"position", "module", "parent"}
        if call.kind == "debug" or not own.keys() <= kept or sum(leaf.is_tensor for leaf in leaves) != len(entries):
            return None
        return _Form(
            call.form,
            call.is_backward,
            call.kind == "parameters_grad",
            call.has_nulls,
            len(entries),
            [leaf.section for leaf in leaves],
            [leaf.path for leaf in leaves],
            numbers,
            [leaf.plain for leaf in leaves],
            [leaf.is_tensor for leaf in leaves],
        )
