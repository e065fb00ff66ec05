"""Turn the JSON of records into structs. What passes here has the types and sizes that all later code relies on."""

import json
import math
from sys import intern
from typing import Any, TypeVar

import msgspec
from msgspec.structs import force_setattr, replace

from msprobe_core.dump.entries import Entry
from msprobe_core.dump.names import parse_name
from msprobe_core.dump.schema import EMPTY_RECORD, MOST_ELEMENTS, SECTIONS, Node, Plain, Record, Tensor

DEEPEST = 100  # values within values, and calls within calls
_RECENT_TENSORS = 2048  # whose JSON is kept, so that their next rows need no parsing
_T = TypeVar("_T")
_Place = str | tuple["_Place", str | int]
"""A name, or a key within a place. It is spelt out only for a message."""
_NO_VALUES: dict[str, Node] = {}
_NAMES = frozenset(("module", "parent", "source", "region", "forward"))
_REPEATED = frozenset(("settings", "defaults", "gradient_of", "group_ranks"))


class Damaged(Exception):
    """Part of a dump does not follow the format. The message says which part, and how."""


def convert(content: Any, kind: type[_T], place: _Place) -> _T:
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$")
        raise Damaged(
            f"in {_spelt(place)[:200]}{key[:200].rstrip('`')}: {problem[:1].lower()}{problem[1:200]}"
        ) from None


def _spelt(place: _Place) -> str:
    return place if isinstance(place, str) else f"{_spelt(place[0])}.{place[1]}"


def as_read(entry: Entry) -> Entry:
    """What the recorder has in memory, as a reader of its dump would get it."""
    return json.loads(msgspec.json.encode(entry))


class Parser:
    """The records of one parser share their equal strings, tensors and settings."""

    def __init__(self) -> None:
        self._tensors: dict[object, tuple[Entry, Tensor]] = {}
        self._pool: dict[object, Any] = {}

    def record(self, name: str, body: Entry, is_variable: bool = False) -> Record:
        # The keys of these two kinds are the user's names, which may be any of a record's own.
        if is_variable or (".parameters_grad" in name and parse_name(name).kind == "parameters_grad"):
            return replace(EMPTY_RECORD, value=self._node(body, name))
        record = convert(body, Record, name)
        # New structs are finished in place, which is quicker than copying them.
        force_setattr(record, "settings", record.settings or EMPTY_RECORD.settings)
        force_setattr(record, "defaults", record.defaults or EMPTY_RECORD.defaults)
        for key, value in body.items():
            if key in SECTIONS:
                value = () if value is None else self._node(value, (name, SECTIONS[key]))
            elif key in _NAMES:
                value = value and intern(value)
            elif key == "arg_names":
                value = self._pool.setdefault((key, record.arg_names), record.arg_names)
            elif key in _REPEATED:  # by its text, since 1, 1.0 and True are equal
                value = self._pool.setdefault((key, repr(value)), () if value is None else getattr(record, key))
            elif key == "value":
                value = None
            else:
                continue
            force_setattr(record, key, value)
        return record

    def _node(self, content: Any, place: _Place, depth: int = 1) -> Node:
        kind = type(content)
        if kind is dict and type(content.get("type")) is str:
            return self._tensor(content, place) if "shape" in content else self._plain(content)
        if depth >= DEEPEST:
            raise RecursionError
        if not content:
            return None if content is None else () if kind is list else _NO_VALUES
        if kind is list:
            return tuple([self._node(item, (place, key), depth + 1) for key, item in enumerate(content)])
        if kind is dict:
            return {key: self._node(item, (place, key), depth + 1) for key, item in content.items()}
        return _NO_VALUES

    def _plain(self, entry: Entry) -> Plain:
        if (plain := self._pool.get(text := repr(entry))) is None:
            details = {key: value for key, value in entry.items() if key not in ("type", "value")}
            plain = self._pool[text] = Plain(intern(entry["type"]), entry.get("value"), details)
        return plain

    def _tensor(self, entry: Entry, place: _Place) -> Tensor:
        key = entry.get("origin") or entry.get("Norm")
        if (known := self._tensors.get(key)) and known[0] == entry:
            return known[1]
        tensor = convert(entry, Tensor, place)
        if (tensor.max is None) != (tensor.min is None):
            raise Damaged(f"{_spelt(place)} has only one of Max and Min")
        if tensor.fingerprint and (tensor.max is None or tensor.mean is None or tensor.norm is None):
            raise Damaged(f"{_spelt(place)} has a fingerprint, but not all of its statistics")
        if math.prod(tensor.shape) > MOST_ELEMENTS:
            raise Damaged(f"{_spelt(place)} has more elements than any tensor")
        for part in (tensor, tensor.finite) if tensor.finite else (tensor,):
            math.hypot(part.max or 0, part.min or 0, part.mean or 0, part.norm or 0)  # refuses integers beyond float64
        force_setattr(tensor, "type", intern(tensor.type))
        force_setattr(tensor, "dtype", intern(tensor.dtype))
        force_setattr(tensor, "shape", self._pool.setdefault(tensor.shape, tensor.shape))
        if len(self._tensors) == _RECENT_TENSORS:
            self._tensors.clear()
        self._tensors[key] = entry, tensor
        return tensor
