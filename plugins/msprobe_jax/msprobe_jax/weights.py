"""Name the modules and the weights of a step. A scanned stack of layers becomes a numbered list, as in PyTorch."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from msprobe_core.numerics.dtypes import Array
from msprobe_jax.layers import Layout, uncalled_layer
from msprobe_jax.marks import Path
from msprobe_jax.values import Event, Item, TracedOp, Value, events_in


class ShownWeight(NamedTuple):
    """One layer's part of one of the program's arrays."""

    module: str
    label: str
    indices: tuple[int, ...]
    layout: Layout

    @property
    def name(self) -> str:
        return f"{self.module}.{self.label}".lstrip(".")

    def taken_from(self, whole: Any) -> Array:
        return self.layout(np.asarray(whole)[(*self.indices, ...)])


class WeightNames:
    def __init__(self) -> None:
        self.paths: dict[Value, Path] = {}
        """Of each array in its model's variables."""
        self._models: dict[Value, Path] = {}
        self._parts: dict[Value, dict[str, ShownWeight]] = defaultdict(dict)
        self._arrays: dict[Any, Array] = {}

    def name(self, items: list[Item]) -> None:
        """Give each module call its path. The first model has the empty one, and the next is `model1`."""
        for event in events_in(items, "call", "gradients", "update"):
            if event.note.kind == "call":
                tree = {path: value.origin[0] for path, value in event.values["tree"].items()}
                self.paths.update((whole, path) for path, whole in tree.items())
                others = len(set(self._models.values()))
                new = (f"model{others}",) if others else ()
                model = next((self._models[whole] for whole in tree.values() if whole in self._models), new)
                self._models.update(dict.fromkeys(tree.values(), model))
                self._name_call(event, model if tree else (event.note.facts.layer.kind,), (), (), ())
                continue
            for path, value in event.values["weights"].items():
                self.paths.setdefault(value.origin[0], path)
                if event.note.kind == "update" and value.origin[0] in self._models:
                    self._models[event.values["after"][path]] = self._models[value.origin[0]]

    def _name_call(self, call: Event, model: Path, outer: Path, shown: Path, indices: tuple[int, ...]) -> None:
        """`outer` is the caller's path in the variables, and `shown` the same with the `indices` of its slice."""
        site = call.note.facts
        path, own_indices = site.path, indices
        for relative, weight in list(call.values["tree"].items())[:1]:
            if weight.origin[0] in self.paths:
                own_indices = weight.origin[1]
                if path is None:
                    path = self.paths[weight.origin[0]][: -len(relative)] + (
                        site.name[-1:] if site.is_tied_head else ()
                    )
        path = outer + site.name if path is None else path
        if path[: len(outer)] == outer and own_indices[: len(indices)] == indices:
            shown += (*path[len(outer) :], *map(str, own_indices[len(indices) :]))
        else:
            shown = (*path, *map(str, own_indices))
        call.path = ".".join(model + shown)
        for (key,), value in (*call.values["parameters"].items(), *call.values["buffers"].items()):
            label, layout = site.layer.weight(key)
            part = ShownWeight(call.path, label, value.origin[1], layout)
            self._parts[value.origin[0]].setdefault(part.name, part)
        for inner in events_in(call.inside, "call"):
            self._name_call(inner, model, path, shown, own_indices)

    def parts(self, whole: Value) -> list[ShownWeight]:
        """A tied weight comes once for each of its names."""
        if self._parts.get(whole):
            return list(self._parts[whole].values())
        *module, key = self._models.get(whole, ()) + self.paths[whole]
        label, layout = uncalled_layer(np.ndim(whole.array)).weight(key)
        return [ShownWeight(".".join(module), label, (), layout)]

    def state(self, call: Event, section: str) -> dict[str, tuple[Value, Layout]]:
        """By label. The parameters include those that the module's own ops take from a module that is never called."""
        found = {}
        for (key,), value in call.values[section].items():
            label, layout = call.note.facts.layer.weight(key)
            found[label] = value, layout
        ops = (op for op in call.inside if isinstance(op, TracedOp) and section == "parameters")
        for value in (value for op in ops for value in op.inputs):
            if value.origin[0] in self.paths and not self._parts.get(value.origin[0]) and not value.origin[1]:
                (part,) = self.parts(value.origin[0])
                found[part.name.removeprefix(f"{call.path}.")] = value, part.layout
        return found

    def shown(self, value: Value, layout: Layout) -> Array:
        """The same object for each use of one weight."""
        key = value.origin, value.array.dtype
        if key not in self._arrays:
            self._arrays[key] = layout(np.asarray(value.array)).view()
        return self._arrays[key]

    def shown_part(self, whole: Value, part: ShownWeight) -> Array:
        return self.shown(Value(np.asarray(whole.array)[(*part.indices, ...)], (whole, part.indices)), part.layout)
