"""What a record says of how a call was set up: the names of its arguments, their defaults, and plain settings."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from msprobe_core.dump.entries import encodable, number
from msprobe_core.io.free_text import conceal, conceal_identifiers, conceal_sequence

_PLAIN = frozenset((bool, int, float, str, type(None)))
_LONGEST_SETTING = 200  # characters or items; more is data, not a setting


def signature_of(func: Callable[..., Any]) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The names of a Python function's positional arguments, and its plain defaults. Both are empty if unknown."""
    try:
        parameters = inspect.signature(func).parameters.values()
    except (TypeError, ValueError):
        return (), {}
    names = tuple("input" if p.name == "self" else p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
    return names, plain_settings({p.name: p.default for p in parameters})


def plain_settings(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The public attributes that are numbers, short text, or short sequences of those. Free text is concealed."""
    settings: dict[str, Any] = {}
    for name in _public(tuple(attributes)):
        value = attributes[name]
        kind = type(value)
        if kind is bool or value is None:
            settings[name] = value
        elif kind is int:
            settings[name] = conceal_identifiers(value)
        elif isinstance(value, float):
            settings[name] = number(float(value))
        elif kind is str and len(value) <= _LONGEST_SETTING:
            settings[name] = conceal(encodable(value))
        elif kind in (tuple, list) and len(value) <= _LONGEST_SETTING and _PLAIN.issuperset(map(type, value)):
            settings[name] = conceal_sequence(value)
    return settings


@lru_cache(maxsize=1024)
def _public(names: tuple[str, ...]) -> list[str]:
    """Most attributes of a module are the framework's own, and the same in all."""
    return [name for name in names if name[:1] != "_"]
