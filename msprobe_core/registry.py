"""What is known of a framework's calls, as plain data that needs no framework."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msprobe_core.ops.traits import Trait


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
    """By an op's own name, else its canonical one: restates its settings, once renamed, in PyTorch's convention."""
    references: Callable[[], Mapping[str, Callable[..., Any]]] | None = None
    """Loads the definitions that ops are judged against, by `Prefix.name` or by bare name.

    Each takes the op's arguments, with PyTorch tensors on the CPU, and is differentiable. Only the process that
    computes references calls this, so it may import PyTorch.
    """
    namesakes: Mapping[str, str] = field(default_factory=dict)
    """By record prefix: the prefix of PyTorch's ops that have the same names and meanings, such as `Mint`: `Torch`."""
    operators: Callable[[str], Any] | None = None
    """Imports the framework and returns the `Operators` that run its ops on a device, such as `cpu` or `npu:1`."""
    script: Path | None = None
    """A template that extends `reproduce.py.jinja` with this framework's spelling of a call."""
    traits: Mapping[str, Trait] = field(default_factory=dict)
    """By canonical name: what an op or a module class does to errors, beyond what `ops/traits.py` says of it."""
    families: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    """By an op's canonical name: predicts its error. It takes an `Operation` and gives a `Prediction` (bound.md)."""
    remarks: Mapping[tuple[str, str, Any], str] = field(default_factory=dict)
    """What a reason adds for a usual mistake: by canonical op, setting and value, or op, weight and `transposed`."""
