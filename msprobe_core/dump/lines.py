"""Read the lines of a dump.json in bulk.

A step repeats a few call sites, and most tensors stand in several records. So the tensors and the names are cut out of
the text, and the parser sees each distinct tensor once, and each distinct form that remains of a line.
"""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import xxhash

from msprobe_core.dump.names import Kind, Name, parse_name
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
    leaves: list[tuple[str, str, int, Plain | None]]
    """The section and path of each, with the number of its tensor in the line, or else its plain value."""
    module: int | None
    link: int | None
    """The numbers of these two names in the line."""


class LineReader:
    """The dumps that one reader reads share their equal forms, names and tensors. It holds on to all of them."""

    def __init__(self) -> None:
        self.parser = Parser()
        self._forms: dict[tuple[str, Kind, bool], _Form | None] = {}
        self._tensors: dict[int, Tensor | None] = {}
        self._names: dict[str, Name] = {}

    def calls(self, text: bytes, is_frame: bool, attempt: int = 0) -> list[Call]:
        """`text` is the inside of a JSON object of records. Raises ValueError if it is not."""
        if not text:
            return []
        if attempt == len(_TENSORS) or HOLE.encode() in text or _NAME_HOLE.encode() in text:
            records = decode(b"{%s}" % text).items()
            return [Call.of(name, self.parser.record(name, body), is_frame) for name, body in records]
        parts = _TENSORS[attempt].split(text)
        entries, pieces = parts[1::2], _NAMES.split(HOLE.encode().join(parts[::2]).decode())
        tensors, names = self._parsed(entries), list(map(self.parser.texts.setdefault, pieces[1::2], pieces[1::2]))
        calls: list[Call] = []
        first_tensor = first_name = 0
        for line in f'":{_NAME_HOLE}'.join(pieces[::2]).split(",\n"):
            last_tensor, last_name = first_tensor + line.count(HOLE), first_name + line.count(_NAME_HOLE)
            if call := self._call(line, tensors[first_tensor:last_tensor], names[first_name:last_name], is_frame):
                calls.append(call)
            else:
                given = (entry.decode() for entry in entries[first_tensor:last_tensor])
                calls += self.calls(_filled(line, given, names[first_name:last_name]), is_frame, attempt + 1)
            first_tensor, first_name = last_tensor, last_name
        return calls

    def _parsed(self, entries: list[bytes]) -> list[Tensor | None]:
        known, digests = self._tensors, list(map(xxhash.xxh3_128_intdigest, entries))
        for digest, entry in zip(digests, entries):
            if digest not in known:
                known[digest] = self.parser.tensor(entry)
        return list(map(known.__getitem__, digests))

    def _call(self, line: str, tensors: list[Any], names: list[str], is_frame: bool) -> Call | None:
        """None if the line cannot be put together from its parts."""
        key, _, body = line.partition('":')
        name = self.parser.texts.setdefault(name := key[1:], name)
        if not (all(tensors) and (parsed := self._names.get(name) or self._name(name)) and key[:1] == '"'):
            return None
        if (form := self._forms.get((body, parsed.kind, parsed.backward), ())) == ():
            if len(self._forms) == _MOST_FORMS:
                self._forms.clear()
            form = self._forms[body, parsed.kind, parsed.backward] = self._form(name, body)
        if not form:
            return None
        record, has_nulls, leaves, module, link = form
        call = Call(
            name, record, is_frame, parsed.kind, parsed.prefix, parsed.op, parsed.number, parsed.backward,
            parsed.path if module is None else names[module], None if link is None else names[link], has_nulls,
        )  # fmt: skip
        call.leaves = tuple([
            Leaf(call, section, path, NO_TENSOR, plain, False) if plain else Leaf(call, section, path, tensors[number])
            for section, path, number, plain in leaves
        ])  # fmt: skip
        return call

    def _name(self, name: str) -> Name | None:
        """None unless JSON spells it as it is."""
        if not name.isprintable() or '"' in name or "\\" in name:
            return None
        parsed = self._names[name] = parse_name(name)
        parsed.path = self.parser.texts.setdefault(parsed.path, parsed.path)
        return parsed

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
        leaves = [(leaf.section, leaf.path, leaf.tensor.sketch or 0, leaf.plain) for leaf in call.leaves]
        call.leaves = ()  # they refer to the call, and a worker collects no cycles
        return _Form(record, call.has_nulls, leaves, names.get(record.module or ""), names.get(call.link or ""))


def _filled(line: str, tensors: Iterable[str], names: Iterable[str]) -> bytes:
    fillings = {HOLE: iter(tensors), _NAME_HOLE: map(json.dumps, names)}
    return _HOLES.sub(lambda hole: next(fillings[hole[0]]), line).encode()
