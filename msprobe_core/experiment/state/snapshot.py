"""All that a model holds at one moment: weights, buffers, attributes, caches and random generators."""

import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import is_
from types import FunctionType, MemberDescriptorType
from typing import Any

import numpy as np

from msprobe_core.experiment.state import objects
from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.backend import HookManager
from msprobe_core.record.isolation.isolator import experiments_of


class ModelSnapshot:
    """Restoring it changes objects in place, so each keeps its identity. It may be restored any number of times.

    Of the variables outside the objects, in closures and globals, only random generators are held: the rest may be
    the program's own logs.
    """

    def __init__(self, hooks: HookManager, roots: Iterable[Any]) -> None:
        self._tensors, self._experiments = hooks.tensors, experiments_of(hooks)
        self._undo: list[Callable[[], Any]] = []
        self._values: dict[int, tuple[Any, Array]] = {}
        self._undo += [partial(random.setstate, random.getstate()), partial(np.random.set_state, np.random.get_state())]
        held = list(objects.reachable(roots, lambda value: isinstance(value, hooks.tensors.type)))
        for value in held:
            self._hold(value)
        for value in _outer_variables(held):
            self._hold_generator(value)

    def __iter__(self) -> Iterator[tuple[Any, Array]]:
        """The tensors that can be written to, each with its values."""
        return iter(self._values.values())

    def values_of(self, tensors: Iterable[Any]) -> list[tuple[Any, Array]]:
        """The same, for these tensors only."""
        return [self._values[key] for key in dict.fromkeys(map(id, tensors)) if key in self._values]

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        for tensor, values in self._values.values():
            if not same_bits(self._tensors.to_numpy(tensor), values):
                self._experiments.write(tensor, values)

    def _hold(self, value: Any) -> None:
        if isinstance(value, self._tensors.type):
            self._undo.append(self._experiments.hold(value))
            values = self._tensors.to_numpy(value) if self._experiments.is_writable(value) else None
            if values is not None:
                self._values[id(value)] = value, values.copy()
            return
        self._hold_generator(value)
        if isinstance(value, dict):
            self._undo.append(partial(_restore_dict, value, list(_dict_type(value).items(value))))
        elif isinstance(value, list | deque | set):
            self._undo.append(partial(_restore_collection, value, list(value)))
        elif isinstance(value, np.ndarray) and value.flags.writeable and not isinstance(value, np.memmap):
            self._undo.append(partial(np.copyto, value, value.copy()))
        if objects.has_open_attributes(type(value)):
            self._undo.append(partial(_restore_instance, value, type(value), objects.slot_values(value)))

    def _hold_generator(self, value: Any) -> None:
        if isinstance(value, np.random.Generator):
            value = value.bit_generator
        if isinstance(value, np.random.BitGenerator):
            self._undo.append(partial(setattr, value, "state", value.state))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._undo.append(partial(value.setstate, value.getstate()))
        elif issubclass(type(value), (np.random.RandomState, *self._experiments.generator_types)):
            self._undo.append(partial(value.set_state, value.get_state()))


def same_bits(first: Array | None, second: Array) -> bool:
    if first is None or first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.itemsize > 8:
        return np.array_equal(first, second, equal_nan=True)
    return np.array_equal(first.view(f"u{first.itemsize}"), second.view(f"u{first.itemsize}"))


def _outer_variables(held: list[Any]) -> Iterator[Any]:
    """The closure variables and globals that these functions name, and the methods and attributes of these classes."""
    kinds = {base for kind in set(map(type, held)) for base in kind.__mro__ if objects.has_open_attributes(base)}
    for value in (*held, *(attribute for kind in kinds for attribute in vars(kind).values())):
        if isinstance(value, FunctionType):
            yield from objects.captured(value).values()
            yield from map(value.__globals__.get, value.__code__.co_names)
    yield from (attribute for kind in kinds for attribute in vars(kind).values())


def _dict_type(value: dict[Any, Any]) -> Any:
    """A subclass may forbid changes, or act on them."""
    return OrderedDict if isinstance(value, OrderedDict) else dict


def _restore_dict(value: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    kind = _dict_type(value)
    now = list(kind.items(value))
    if len(now) != len(items) or any(new[0] is not old[0] or new[1] is not old[1] for new, old in zip(now, items)):
        kind.clear(value)
        for key, item in items:
            kind.__setitem__(value, key, item)


def _restore_collection(value: Any, items: list[Any]) -> None:
    if len(value) != len(items) or not all(map(is_, value, items)):
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(items)


def _restore_instance(value: Any, kind: type, slots: dict[MemberDescriptorType, Any]) -> None:
    if type(value) is not kind:  # a lazy layer becomes an ordinary one at its first call
        value.__class__ = kind
    now = objects.slot_values(value)
    for slot in now.keys() - slots.keys():
        slot.__delete__(value)
    for slot, item in slots.items():
        if slot not in now or now[slot] is not item:
            slot.__set__(value, item)
