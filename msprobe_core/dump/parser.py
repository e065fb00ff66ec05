"""Turn the JSON of records into structs. What passes here has the types and sizes that all later code relies on."""

import json
import math
from sys import intern
from typing import Any, TypeVar

import msgspec
from msgspec.structs import force_setattr, replace

from msprobe_core.dump.entries import Entry
from msprobe_core.dump.names import holds_gradients
from msprobe_core.dump.schema import EMPTY_RECORD, MOST_ELEMENTS, SECTIONS, FullTensor, Node, Plain, Record, Tensor

DEEPEST = 100  # values within values, and calls within calls
_T = TypeVar("_T")
_Place = str | tuple["_Place", str | int]
"""A name, or a key within a place. It is spelt out only for a message."""
_USUAL_KEYS = frozenset(Tensor.__struct_encode_fields__)
_decode_usual = msgspec.json.Decoder(Tensor).decode
_NO_VALUES: dict[str, Node] = {}
_NAMES = frozenset(("module", "parent", "source", "region", "forward"))
_REPEATED = frozenset(("settings", "defaults", "gradient_of", "group_ranks"))


class Damaged(Exception):
    """Part of a dump does not follow the format. The message says which part, and how."""


def decode(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:  # the fast parser does not know NaN and Infinity
        return json.loads(text)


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
    """The records of one parser share their equal strings and settings."""

    def __init__(self) -> None:
        self._pool: dict[object, Any] = {}
        self.texts: dict[str, str] = {}
        """The one copy of each name."""

    def record(self, name: str, body: Entry, is_variable: bool = False) -> Record:
        has_gradients = holds_gradients(name)
        if has_gradients and type(body.get("position")) is int:  # a frame; a parameter of that name would have a list
            return replace(EMPTY_RECORD, value=self._node(body.get("value"), name), position=body["position"])
        if is_variable or has_gradients:
            return replace(EMPTY_RECORD, value=self._node(body, name))
        record = convert(body, Record, name)
        # New structs are finished in place, which is quicker than copying them.
        force_setattr(record, "settings", record.settings or EMPTY_RECORD.settings)
        force_setattr(record, "defaults", record.defaults or EMPTY_RECORD.defaults)
        for key, value in body.items():
            if key in SECTIONS:
                value = () if value is None else self._node(value, (name, SECTIONS[key]))
            elif key in _NAMES:
                value = value and self.texts.setdefault(value, value)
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
            return self.tensor(content, place) if "shape" in content else self._plain(content)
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

    def tensor(self, entry: Entry, place: _Place) -> Tensor:
        return self._checked(convert(entry, Tensor if entry.keys() <= _USUAL_KEYS else FullTensor, place), place)

    def tensor_of_text(self, text: bytes) -> Tensor:
        try:
            return self._checked(_decode_usual(text), "")
        except msgspec.DecodeError:  # it has a rarer key, NaN or Infinity
            return self.tensor(decode(text), "")

    def _checked(self, tensor: Tensor, place: _Place) -> Tensor:
        high, low, mean, norm = tensor.max, tensor.min, tensor.mean, tensor.norm
        if not type(high) is type(low) is type(mean) is type(norm) is float or tensor.finite:
            if (high is None) != (low is None):
                raise Damaged(f"{_spelt(place)} has only one of Max and Min")
            if tensor.fingerprint and (high is None or mean is None or norm is None):
                raise Damaged(f"{_spelt(place)} has a fingerprint, but not all of its statistics")
            for part in (tensor, tensor.finite or tensor):  # refuse integers beyond float64
                math.hypot(part.max or 0, part.min or 0, part.mean or 0, part.norm or 0)
        if (kind := self._pool.get(key := (tensor.type, tensor.dtype, tensor.shape))) is None:
            if math.prod(tensor.shape) > MOST_ELEMENTS:
                raise Damaged(f"{_spelt(place)} has more elements than any tensor")
            kind = self._pool[key] = intern(tensor.type), intern(tensor.dtype), tensor.shape
        force_setattr(tensor, "type", kind[0])
        force_setattr(tensor, "dtype", kind[1])
        force_setattr(tensor, "shape", kind[2])
        force_setattr(tensor, "origin", self.texts.setdefault(tensor.origin, tensor.origin))
        return tensor
