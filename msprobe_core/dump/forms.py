"""Take a record apart into its names, its tensors, and the form that all records of its call site share."""

from collections.abc import Iterator
from typing import Any

from msprobe_core.dump.entries import Entry
from msprobe_core.dump.names import holds_gradients
from msprobe_core.dump.schema import SECTIONS

_OWN_KEYS = {"module": str, "parent": str, "forward": str, "position": int}


def take_apart(name: str, body: Entry, holes: Iterator[Any]) -> tuple[Entry, Entry, list[Entry]]:
    """The keys that say where the call stands; the others, with one of `holes` for each tensor; and those tensors."""
    own: Entry = {}
    form: Entry = {}
    tensors: list[Entry] = []
    sections = body if holds_gradients(name) else SECTIONS
    for key, value in body.items():
        if type(value) is _OWN_KEYS.get(key):
            own[key] = value
        elif value and key in sections:
            form[key] = _hollow(value, holes, tensors)
        else:
            form[key] = value
    return own, form, tensors


def _hollow(node: Any, holes: Iterator[Any], tensors: list[Entry]) -> Any:
    kind = type(node)
    if kind is list or kind is tuple:
        items = []
        for item in node:
            if type(item) is not dict or type(item.get("type")) is not str:
                item = _hollow(item, holes, tensors)
            elif "shape" in item:
                tensors.append(item)
                item = next(holes)
            items.append(item)
        return items
    if kind is not dict:
        return node
    if type(node.get("type")) is str:
        return _hollow([node], holes, tensors)[0]
    return dict(zip(node, _hollow([*node.values()], holes, tensors)))
