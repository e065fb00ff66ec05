"""Read the lines of a dump.json in bulk.

A step repeats a few call sites, and most tensors stand in several records. So the tensors and the names are cut out of
the text, and the parser sees each distinct tensor once, and each distinct form that remains of a line. Two runs of one
program have the same lines but for their tensors, so little else is read of the second.
"""

import json
import re
from collections.abc import Iterable
from itertools import repeat
from typing import Any, NamedTuple

import xxhash

from msprobe_core.dump.names import Kind, parse_name
from msprobe_core.dump.parser import Damaged, Parser, decode
from msprobe_core.dump.records import HOLE, NO_TENSOR, Call, Leaf
from msprobe_core.dump.schema import Plain, Record, Tensor

# The first is four times as quick, and misses the end of a tensor that has objects inside it.
_TENSORS = (
    re.compile(rb'(\{"type":"[^"]*","dtype":[^}]*\})'),
    re.compile(rb'(\{"type":"[^"]*","dtype":[^{}]*(?:\{[^{}]*(?:\{[^{}]*\}[^{}]*)*\}[^{}]*)*\})'),
)
_NAMES = re.compile(r'":"(?:(?<="module":")|(?<="parent":")|(?<="forward":"))([^"\\\0-\x1f]*)"')
_NAME_HOLE = "\2"  # as HOLE, it cannot stand in JSON
_HOLES = re.compile(f"[{HOLE}{_NAME_HOLE}]")
_MOST_FORMS = 1 << 14  # whose text is kept


class _Form(NamedTuple):
    record: Record
    has_nulls: bool
    sections: list[str]
    paths: list[str]
    numbers: list[int]
    """For each leaf, the number of its tensor in the line; -1 for a plain value."""
    plains: list[Plain | None]
    are_tensors: list[bool]
    module: int | None
    link: int | None
    """The numbers of these two names in the line."""


class _Line(NamedTuple):
    """All that a line says but its tensors."""

    name: str
    form: _Form
    fields: tuple[Any, ...]
    """Those of its `Call`, from `kind` to `has_nulls`."""


class LineReader:
    """The dumps that one reader reads share their equal forms, names and tensors. It holds on to all of them."""

    def __init__(self) -> None:
        self.parser = Parser()
        self._forms: dict[tuple[str, Kind, bool], _Form | None] = {}
        self._tensors: dict[int, Tensor | None] = {}
        self._lines: dict[int, _Line | None] = {}
        """As the tensors, by the digest of their text."""

    def calls(self, text: bytes, is_frame: bool, attempt: int = 0) -> list[Call]:
        """`text` is the inside of a JSON object of records. Raises ValueError if it is not."""
        if not text:
            return []
        if attempt == len(_TENSORS) or HOLE.encode() in text or _NAME_HOLE.encode() in text:
            records = decode(b"{%s}" % text).items()
            return [Call.of(name, self.parser.record(name, body), is_frame) for name, body in records]
        parts = _TENSORS[attempt].split(text)
        entries, calls, end = parts[1::2], [], 0
        tensors, hole = self._parsed(entries), HOLE.encode()
        for rest in hole.join(parts[::2]).split(b",\n"):
            start, end = end, end + rest.count(hole)
            digest, own = xxhash.xxh3_128_intdigest(rest), tensors[start:end]
            line = self._lines.get(digest) or self._lines.setdefault(digest, self._line(rest.decode()))
            if line is None or not all(own):
                whole = _filled(rest.decode(), (entry.decode() for entry in entries[start:end]), ())
                calls += self.calls(whole, is_frame, attempt + 1)
                continue
            name, (record, _, sections, paths, numbers, plains, are_tensors, _, _), fields = line
            call = Call(name, record, is_frame, *fields)
            own.append(NO_TENSOR)
            given: Iterable[Any] = map(own.__getitem__, numbers)
            call.leaves = tuple(map(Leaf, repeat(call), sections, paths, given, plains, are_tensors))
            calls.append(call)
        return calls

    def _parsed(self, entries: list[bytes]) -> list[Tensor | None]:
        known, digests = self._tensors, list(map(xxhash.xxh3_128_intdigest, entries))
        for digest, entry in zip(digests, entries):
            if digest not in known:
                known[digest] = self.parser.tensor(entry)
        return list(map(known.__getitem__, digests))

    def _line(self, text: str) -> _Line | None:
        """None if the line cannot be put together from its parts."""
        pieces, shared = _NAMES.split(text), self.parser.texts.setdefault
        key, _, body = f'":{_NAME_HOLE}'.join(pieces[::2]).partition('":')
        name, names = key[1:], pieces[1::2]
        if key[:1] != '"' or not name.isprintable() or '"' in name or "\\" in name:  # JSON spells it in another way
            return None
        parsed = parse_name(name)
        if (form := self._forms.get((body, parsed.kind, parsed.backward), ())) == ():
            if len(self._forms) == _MOST_FORMS:
                self._forms.clear()
            form = self._forms[body, parsed.kind, parsed.backward] = self._form(name, body)
        if not form:
            return None
        module = parsed.path if form.module is None else names[form.module]
        link = None if form.link is None else shared(names[form.link], names[form.link])
        fields = parsed.kind, parsed.prefix, parsed.op, parsed.number, parsed.backward, shared(module, module), link
        return _Line(shared(name, name), form, (*fields, form.has_nulls))

    def _form(self, name: str, body: str) -> _Form | None:
        """The parser gets numbered stand-ins. None if any turns up elsewhere, as a name among the settings does."""
        tensors = [json.dumps({"type": HOLE, "dtype": "", "shape": [], "sketch": at}) for at in range(body.count(HOLE))]
        names = {f"{HOLE}{at}": at for at in range(body.count(_NAME_HOLE))}
        try:
            call = Call.of(name, self.parser.record(name, decode(_filled(body, tensors, names))))
        except (Damaged, ValueError, TypeError, AttributeError):  # it is named when the whole line is parsed
            return None
        record, found = call.form, [leaf.tensor for leaf in call.leaves if leaf.is_tensor]
        named = [text for text in (record.module, call.link) if text is not None]
        if sorted(named) != sorted(names) or (call.is_backward and record.module is not None):
            return None
        if len(found) != len(tensors) or {tensor.sketch for tensor in found if tensor.type == HOLE} != set(
            range(len(tensors))
        ):
            return None
        leaves, call.leaves = call.leaves, ()  # they refer to the call, and a worker collects no cycles
        return _Form(
            record,
            call.has_nulls,
            [leaf.section for leaf in leaves],
            [leaf.path for leaf in leaves],
            [leaf.tensor.sketch or 0 if leaf.is_tensor else -1 for leaf in leaves],
            [leaf.plain for leaf in leaves],
            [leaf.is_tensor for leaf in leaves],
            names.get(record.module or ""),
            names.get(call.link or ""),
        )


def _filled(line: str, tensors: Iterable[str], names: Iterable[str]) -> bytes:
    fillings = {HOLE: iter(tensors), _NAME_HOLE: map(json.dumps, names)}
    return _HOLES.sub(lambda hole: next(fillings[hole[0]]), line).encode()
