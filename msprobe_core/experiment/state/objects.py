"""Look into the program's own objects: containers, dataclasses and instances of any class."""

import argparse
import dataclasses
import enum
import sys
import threading
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

COLLECTIONS = (tuple, list, deque, set, frozenset)

_RECORDS = (SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap)
_CLOSED = (type, ModuleType, enum.Enum, threading.Thread, np.ndarray, np.generic, np.dtype, str, bytes, int, float)


def has_open_attributes(kind: type) -> bool:
    """False for the standard library's machinery, such as a logger, a queue or a file: other threads use those."""
    if issubclass(kind, _CLOSED):
        return False
    is_standard = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names
    return not is_standard or kind in _RECORDS or dataclasses.is_dataclass(kind)


def instance_dict(value: Any) -> dict[str, Any] | None:
    if not has_open_attributes(type(value)) or not type(value).__dictoffset__:
        return None
    return vars(value)


def slots_of(kind: type) -> tuple[MemberDescriptorType, ...]:
    bases = [base for base in kind.__mro__ if vars(base).get("__slots__") and has_open_attributes(kind)]
    return tuple(slot for base in bases for slot in vars(base).values() if isinstance(slot, MemberDescriptorType))


def slot_values(value: Any) -> dict[MemberDescriptorType, Any]:
    """Of the slots that are set."""
    found = {}
    for slot in slots_of(type(value)):
        with suppress(AttributeError):
            found[slot] = slot.__get__(value)
    return found


def parts(value: Any) -> dict[Any, Any]:
    """Its items and its attributes, by the names under which a user knows them."""
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return dict(value)
    if isinstance(value, UserList):
        return dict(enumerate(value))
    found: dict[Any, Any] = {}
    if isinstance(value, dict):
        found.update(value.items())
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        found.update(value._asdict())
    elif isinstance(value, COLLECTIONS):
        found.update(enumerate(value))
    attributes = {slot.__name__: item for slot, item in slot_values(value).items()} | (instance_dict(value) or {})
    return found | {name: item for name, item in attributes.items() if name not in found}


def reachable(roots: Iterable[Any], is_leaf: Callable[[Any], bool]) -> Iterator[Any]:
    """Each object that the roots hold, once and at any depth. The `__dict__` of an instance is one of them."""
    pending = list(roots)
    seen: dict[int, Any] = {}
    while pending:
        value = pending.pop()
        if id(value) in seen or value is None or type(value) in (str, int, float, bool):
            continue
        seen[id(value)] = value
        yield value
        if is_leaf(value):
            continue
        if isinstance(value, dict):
            pending += dict.values(value)
        elif isinstance(value, COLLECTIONS):
            pending += value
        pending += [instance_dict(value), *slot_values(value).values()]


def captured(function: FunctionType) -> dict[str, Any]:
    """The variables that a function takes from the functions around it."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return found
