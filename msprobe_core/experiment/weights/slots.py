"""A model's weights as the pairing sees them, and what their names say."""

import re
import sys
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msprobe_core.experiment.models import LiveModel, LiveWeight
from msprobe_core.numerics.dtypes import is_float
from msprobe_core.ops.names import normal_name
from msprobe_core.ops.paths import INDEX
from msprobe_core.plugins import Plugins
from msprobe_core.record.calls.module_tree import named_modules

_STATISTICS = ("running_mean", "running_var")
_LABELS = dict.fromkeys(("gamma", "scale", "gain"), "weight") | dict.fromkeys(("beta", "shift", "offset"), "bias")
_ROLES = {"query": "q", "queries": "q", "key": "k", "keys": "k", "value": "v", "values": "v"}
_ROLES |= {word: word for word in ("gate", "up", "down")}
_INITIALS = re.compile(r"w?([qkv]{1,3})(proj)?")
_INPUT_FIRST = "Conv1D"  # Hugging Face's linear layer, whose weight is (in, out)


@dataclass(frozen=True, eq=False)
class Slot:
    weight: LiveWeight
    side: str
    """`target` or `golden`."""
    path: str
    """Of its module."""
    label: str
    """Its own name in PyTorch's words, such as `weight` for `gamma`."""
    kind: str
    """Its module's class, likewise."""
    shape: tuple[int, ...]
    is_float: bool
    output_axis: int | None
    """The axis that counts the layer's outputs, if its class tells."""
    is_in_sequence: bool
    """Whether its module's parent calls its children in their order."""

    @property
    def name(self) -> str:
        return self.weight.name

    @property
    def tensor(self) -> Any:
        return self.weight.tensor

    @cached_property
    def axes(self) -> tuple[int, ...]:
        return tuple(size for size in self.shape if size != 1)

    @cached_property
    def form(self) -> Hashable:
        return form_of(self.shape, self.is_float)

    @property
    def is_square(self) -> bool:
        return len(self.axes) == 2 and self.axes[0] == self.axes[1]

    @property
    def is_required(self) -> bool:
        """Other buffers are counters, masks and tables, which a port may well compute instead."""
        return not self.weight.is_buffer or self.label in _STATISTICS

    @property
    def has_usual_label(self) -> bool:
        return self.label in ("weight", "bias", *_STATISTICS)

    @cached_property
    def pattern(self) -> str:
        """Its name with `*` for each index, which it shares with its like in the other layers."""
        return INDEX.sub("*", self.name)

    @cached_property
    def layer(self) -> str:
        """The name that tells it from its neighbours: its module's for `query.weight`, and its own for `w_query`."""
        return self.path if self.has_usual_label else self.name

    @property
    def parent(self) -> str:
        return self.layer.rpartition(".")[0]

    @property
    def local_name(self) -> str:
        return self.layer.rpartition(".")[2]

    @cached_property
    def roles(self) -> tuple[str, ...]:
        """What its name says that it computes: `q` for `to_query`, and `gate` and `up` for `gate_up_proj`."""
        if self.label == "in_proj_weight":  # of PyTorch's MultiheadAttention
            return "q", "k", "v"
        return _roles(self.local_name) or _roles(self.path.rpartition(".")[2])


def slots_of(model: LiveModel, plugins: Plugins) -> list[Slot]:
    """In the order of their definitions."""
    registries = plugins.api_registries(model.hooks.framework)
    labels = {own: label for registry in registries for own, label in registry.arguments.items()}
    kinds = {own: kind for registry in registries for own, kind in registry.ops.items()}
    modules, libraries = dict(named_modules(model.hooks, model.module)), model.hooks.library_paths()
    slots = []
    for weight in model.weights():
        path, _, own = weight.name.rpartition(".")
        if own in model.experiments.constants(weight.module):
            continue
        kind, label = normal_name(type(weight.module).__name__), labels.get(own, own)
        shape = tuple(model.hooks.tensors.describe(weight.tensor)["shape"])
        if own in _LABELS and len(shape) < 2 and not weight.is_buffer:
            mates = [_LABELS.get(name, name) for name in model.hooks.parameters(weight.module)]
            label = _LABELS[own] if mates.count(_LABELS[own]) == 1 else own
        output_axis = _output_axis(type(weight.module), libraries) if "weight" in label else None
        is_in_sequence = "Sequential" in type(modules.get(path.rpartition(".")[0])).__name__
        is_floating = is_float(model.dtype_of(weight.tensor))
        kind = kinds.get(kind, kind)
        slots.append(Slot(weight, model.role, path, label, kind, shape, is_floating, output_axis, is_in_sequence))
    return slots


def form_of(shape: Iterable[int], is_floating: bool) -> Hashable:
    """Equal for weights that fit each other: the same but for axes of length 1, or a matrix and its transpose."""
    axes = tuple(size for size in shape if size != 1)
    return is_floating, tuple(sorted(axes)) if len(axes) == 2 else axes


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]


def _output_axis(layer: type, libraries: tuple[str, ...]) -> int | None:
    """The frameworks' own layers put the outputs first. Their containers and base classes say nothing."""
    for base in layer.__mro__:
        if base.__name__ == _INPUT_FIRST:
            return 1
        file = getattr(sys.modules.get(base.__module__), "__file__", None) or ""
        if file.startswith(libraries) and not re.search("Module|Cell$|Parameter|Sequential", base.__name__):
            return 0
    return None


def _roles(name: str) -> tuple[str, ...]:
    roles: list[str] = []
    for word in words_of(name):
        if word in _ROLES:
            roles.append(_ROLES[word])
        elif initials := _INITIALS.fullmatch(word):
            roles += initials[1]
    return tuple(roles)
