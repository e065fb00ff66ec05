"""Find and replace the tensors in arguments and results, under the paths that a record gives them."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from msprobe_core.record.backend import Args, Kwargs

Change = Callable[[str, Any], Any]
"""Takes a path, such as `input.0`, and the tensor there; returns the tensor to put in its place."""

_DEEPEST = 12  # as in a record; it also ends a cycle


def map_tensors(value: Any, path: str, kind: Any, change: Change, in_place: bool = False, depth: int = 0) -> Any:
    """`value` with each instance of `kind` changed. A container in which nothing changes is returned as it is."""
    if isinstance(value, kind):
        return change(path, value)
    items = _items(value) if depth < _DEEPEST else {}
    mapped = {key: map_tensors(item, f"{path}.{key}", kind, change, in_place, depth + 1) for key, item in items.items()}
    changed = {key: item for key, item in mapped.items() if item is not items[key]}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(type(value), "_make", type(value))(list(mapped.values()))
    value = value if in_place else copy.copy(value)
    for key, item in changed.items():
        if isinstance(value, list | MutableMapping):
            value[key] = item
        else:
            object.__setattr__(value, key, item)
    return value


def map_arguments(args: Args, kwargs: Kwargs, kind: Any, change: Change, in_place: bool = False) -> tuple[Args, Kwargs]:
    return map_tensors(args, "input", kind, change, in_place), map_tensors(
        dict(kwargs), "kwargs", kind, change, in_place
    )


def are_several(output: Any) -> bool:
    """Whether a record lists it as several results. A named tuple is one result with fields."""
    return isinstance(output, tuple) and not hasattr(output, "_asdict")


def map_output(output: Any, kind: Any, change: Change) -> Any:
    return map_tensors(output, "output" if are_several(output) else "output.0", kind, change)


def argument_tensors(args: Args, kwargs: Kwargs, kind: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_arguments(args, kwargs, kind, found.setdefault)
    return found


def output_tensors(output: Any, kind: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_output(output, kind, found.setdefault)
    return found


def flatten(value: Any) -> Iterator[Any]:
    """The parts of a call's result, in the order in which its record lists them."""
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from flatten(item)
    else:
        yield value


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, MutableMapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}
