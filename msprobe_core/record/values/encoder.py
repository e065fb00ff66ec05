"""Turn arguments and results of any type into the JSON of a record."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np

from msprobe_core.dump.entries import NO_STATISTICS, Entry, add_summary, encodable, number
from msprobe_core.io.free_text import (
    conceal,
    conceal_key,
    conceal_name,
    conceal_sequence,
    may_be_token_ids,
    may_identify,
)
from msprobe_core.numerics.summary import summarise
from msprobe_core.record.backend import Tensors
from msprobe_core.record.values.token_guard import replace_fingerprint

OnTensor = Callable[[Any, str], Any]
"""Takes a tensor and its path, such as `input.0`, and returns what stands for it."""

_DEEPEST = 12  # real arguments nest three or four deep
_MOST_FIELDS = 64  # a mapping with more keys is data, such as a vocabulary
_DEEPEST_OBJECT = 3  # a transformed distribution holds an independent one, which holds a normal one
_LONGEST = 10_000  # items or characters; more is a data set passed as an argument


class Encoder:
    def __init__(self, tensors: Tensors, for_operators: bool = False) -> None:
        """An operator's arguments are replayed by the operator check, so its names and lists stay in clear."""
        self._for_operators = for_operators
        self._tensors = tensors
        self._tensor_type = tensors.type

    def encode(self, value: Any, path: str, on_tensor: OnTensor, around: tuple[int, ...] = ()) -> Any:
        """A list for a sequence, an object for a mapping or dataclass, null for None, and an entry for the rest.

        `around` holds the ids of the containers around `value`, so that a cycle ends.
        """
        kind = type(value)
        if not self._for_operators and issubclass(kind, (int, np.integer)) and may_identify(int(value)):
            return {"type": "str", "value": conceal(str(int(value)))}
        if kind is int or kind is bool:
            return {"type": kind.__name__, "value": value}
        if kind is float:
            return {"type": "float", "value": number(value)}
        if value is None:
            return None
        if issubclass(kind, self._tensor_type):
            return on_tensor(value, path)
        if len(around) < _DEEPEST and id(value) not in around:
            around = (*around, id(value))
            if (kind is tuple or kind is list) and len(value) <= _LONGEST:
                if not self._for_operators and may_be_token_ids(value):
                    return {"type": "str", "value": conceal_sequence(value)}
                return self.encode_sequence(value, path, on_tensor, around)
            try:
                return self._encode_rare(value, path, on_tensor, around)
            except Exception:  # a user's object may fail in any way when it is looked at
                pass
        return _opaque(value)

    def encode_sequence(self, items: Any, path: str, on_tensor: OnTensor, around: tuple[int, ...] = ()) -> list[Any]:
        encoded = []
        for item, inner in zip(items, numbered(path, len(items))):
            if issubclass(type(item), self._tensor_type):
                encoded.append(on_tensor(item, inner))
            else:
                encoded.append(self.encode(item, inner, on_tensor, around))
        return encoded

    def encode_items(
        self, items: Mapping[Any, Any], path: str, on_tensor: OnTensor, around: tuple[int, ...] = ()
    ) -> Entry:
        """The keys are kept as they are: the names of arguments or of weights."""
        encoded = {}
        for key, item in items.items():
            name = key if type(key) is str and key.isascii() else _key(key)
            encoded[name] = self.encode(item, f"{path}.{name}", on_tensor, around)
        return encoded

    def _encode_rare(self, value: Any, path: str, on_tensor: OnTensor, around: tuple[int, ...]) -> Any:
        if isinstance(value, str) and not isinstance(value, enum.Enum):
            text = encodable(value[:_LONGEST])
            return {"type": "str", "value": conceal_name(text) if self._for_operators else conceal(text)}
        entry = self._tensors.describe_other(value) or _describe_plain(value)
        if entry is not None:
            return entry
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            value = value._asdict()
        elif dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
            value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        if isinstance(value, Mapping) and len(value) <= _LONGEST:
            concealed = conceal_name if len(value) <= _MOST_FIELDS else conceal_key
            items = {_concealed_key(key, concealed): item for key, item in value.items()}
            return self.encode_items(items, path, on_tensor, around)
        if isinstance(value, list | tuple) and len(value) <= _LONGEST:
            return self.encode(list(value), path, on_tensor, around)
        if path.startswith("output") and (attributes := self._tensor_attributes(value, _DEEPEST_OBJECT)):
            unset = {name: None for name, item in vars(value).items() if item is None and not name.startswith("_")}
            return self.encode_items(attributes | unset, path, on_tensor, around)
        return _opaque(value)

    def _tensor_attributes(self, value: Any, depth: int) -> dict[str, Any]:
        """The public tensors of a result that is an object of the user's own, or a distribution."""
        if not depth or callable(value) or isinstance(value, ModuleType):
            return {}
        return {
            name: item
            for name, item in getattr(value, "__dict__", {}).items()
            if not name.startswith("_")
            and (issubclass(type(item), self._tensor_type) or self._tensor_attributes(item, depth - 1))
        }


def tensors_in(tensors: Tensors, value: Any) -> list[tuple[str, Any]]:
    """The path and the tensor of each one that a record of `value` would have."""
    found: list[tuple[str, Any]] = []
    Encoder(tensors).encode(value, "", lambda tensor, path: found.append((path, tensor)))
    return found


@lru_cache(maxsize=256)
def numbered(path: str, count: int) -> tuple[str, ...]:
    """The paths of a sequence's items."""
    return tuple(f"{path}.{index}" for index in range(count))


def _describe_plain(value: Any) -> Entry | None:
    if isinstance(value, enum.Enum):
        return {"type": type(value).__name__, "value": value.name}
    if isinstance(value, complex | np.complexfloating):
        return {"type": "complex", "value": [number(float(value.real)), number(float(value.imag))]}
    if isinstance(value, np.bool_ | np.number):
        item = value.item()
        return {"type": type(value).__name__, "value": number(item) if isinstance(item, float) else item}
    if isinstance(value, int | float):  # a subclass
        return (
            {"type": "int", "value": int(value)}
            if isinstance(value, int)
            else {"type": "float", "value": number(float(value))}
        )
    if isinstance(value, slice):
        bounds = (value.start, value.stop, value.step)
        return {"type": "slice", "value": [int(at) if isinstance(at, int | np.integer) else None for at in bounds]}
    if value is Ellipsis:
        return {"type": "ellipsis", "value": "..."}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        entry = {"type": "numpy.ndarray", "dtype": value.dtype.name, "shape": value.shape}
        if not value.size:
            return entry | NO_STATISTICS
        add_summary(entry, summarise(value), value.dtype.name)
        if value.dtype.kind in "iu":
            replace_fingerprint(entry, value)
        return entry
    return None


def _key(key: Any) -> str:
    """The text of other objects may hold an address, which differs from run to run, or a whole tensor."""
    plain = isinstance(key, str | int | float | tuple | enum.Enum | None)
    return encodable(str(key) if plain else type(key).__qualname__)


def _concealed_key(key: Any, concealed: Callable[[str], str]) -> str:
    is_plain = isinstance(key, int | float | enum.Enum) and not may_identify(key)
    return _key(key) if is_plain else concealed(_key(key))


def _opaque(value: Any) -> Entry:
    return {"type": "opaque", "value": type(value).__qualname__}
