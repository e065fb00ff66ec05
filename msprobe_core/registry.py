"""What is known of a framework's calls, as plain data that needs no framework."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ApiRegistry:
    """The vocabulary of one framework. The canonical names are PyTorch's, in lower case without underscores."""

    frameworks: tuple[str, ...]
    """The values of a dump's `framework` that this registry describes."""
    ops: Mapping[str, str] = field(default_factory=dict)
    """The canonical name of each op or module class whose own name differs, such as `dense`: `linear`."""
    arguments: Mapping[str, str] = field(default_factory=dict)
    """The canonical name of each argument, setting, parameter or buffer, such as `gamma`: `weight`."""
    conventions: Mapping[str, Callable[[dict[str, Any]], dict[str, Any]]] = field(default_factory=dict)
    """By canonical op: restates its settings, already renamed, in PyTorch's convention."""
