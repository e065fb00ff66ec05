"""The lines of one section of dump.json, and their index. Each form and each tensor's entry is encoded once."""

from itertools import repeat
from typing import Any

import msgspec

from msprobe_core.dump.entries import Entry
from msprobe_core.dump.forms import take_apart
from msprobe_core.dump.index import BETWEEN_LINES, Columns, Stretch

_HOLE = b"\1"  # it cannot stand in JSON
_HOLES = repeat(msgspec.Raw(_HOLE))
_STRETCH = 1 << 18  # bytes, which a reader's cache can hold
_MOST_REMEMBERED = 1 << 14  # forms, and tensors; one that is forgotten is encoded and numbered again
_encode = msgspec.json.Encoder().encode


class Tape:
    def __init__(self) -> None:
        self.texts: list[bytes] = []
        self.stretches: list[Stretch] = []
        """One for each of `texts`."""
        self._lines: list[bytes] = []
        self._size = 0
        self._columns = Columns()
        self._forms: dict[tuple[Any, ...], tuple[int, bytes]] = {}
        """The number of each, and the template of its lines."""
        self._tensors: dict[int, tuple[int, bytes, Entry]] = {}
        """By the id of an entry: its number, its text, and the entry, so that no other takes the id."""
        self._form_count = self._tensor_count = 0

    def add(self, name: str, body: Any) -> bytes:
        """Returns the record's line. If it cannot be encoded, the tape stays as it was."""
        own, form, entries = take_apart(name, body, _HOLES) if type(body) is dict else ({}, body, [])
        key = (_encode(form), *own)
        texts = [_encode(name), *map(_encode, own.values())]
        numbers, known = [], self._tensors
        new: dict[int, tuple[int, bytes, Entry]] = {}
        for entry in entries:
            tensor = known.get(id(entry))
            if tensor is None:
                tensor = new.setdefault(id(entry), (self._tensor_count + len(new), _encode(entry), entry))
            numbers.append(tensor[0])
            texts.append(tensor[1])
        number, template = self._forms.get(key) or (self._form_count, _template(own, form))
        line = template % tuple(texts)

        columns, start = self._columns, self._size
        if number == self._form_count:
            self._forms[key] = number, template
            self._form_count += 1
            columns.new_forms.append((start, start + len(line), len(own) + len(entries)))
        if new:
            at = 0
            for _, text, _ in new.values():
                at = line.find(text, at)
                columns.tensor_starts.append(start + at)
                columns.tensor_lengths.append(len(text))
            known.update(new)
            self._tensor_count += len(new)
        columns.names.append(name)
        columns.modules.append(own.get("module"))
        columns.links.append(own.get("parent", own.get("forward")))
        columns.positions.append(own.get("position"))
        columns.forms.append(number)
        columns.tensors += numbers
        self._lines.append(line)
        self._size = start + len(line) + len(BETWEEN_LINES)
        if self._size > _STRETCH:
            self.end_stretch()
        return line

    def end_stretch(self) -> None:
        if self._lines:
            text = BETWEEN_LINES.join(self._lines)
            self.stretches.append(Stretch.of(text, self._columns))
            self.texts.append(text)
            self._lines, self._size, self._columns = [], 0, Columns()
        for remembered in (self._forms, self._tensors):
            if len(remembered) > _MOST_REMEMBERED:
                remembered.clear()


def _template(own: Entry, form: Any) -> bytes:
    """It takes the texts of the name, of the record's own keys, and of its tensors."""
    text = _encode(dict(zip(own, _HOLES)) | form if own else form)
    return b"%b:" + text.replace(b"%", b"%%").replace(_HOLE, b"%b")
