"""Restate one framework's op and argument names in the canonical ones."""

from collections.abc import Iterable
from typing import Any

from msprobe_core.dump.records import Call, Leaf
from msprobe_core.io.free_text import conceal_identifiers
from msprobe_core.ops.names import normal_name
from msprobe_core.ops.traits import Trait, traits_of
from msprobe_core.registry import ApiRegistry

Settings = dict[str, tuple[str, Any]]
"""By canonical name: the framework's own name, and the value."""


class Vocabulary:
    def __init__(self, registries: Iterable[ApiRegistry]) -> None:
        self._ops: dict[str, str] = {}
        self._arguments: dict[str, str] = {}
        self._conventions: dict[str, Any] = {}
        self._families: dict[str, Any] = {}
        self._added_traits: dict[str, Trait] = {}
        self._remarks: list[tuple[tuple[str, str, Any], str]] = []
        for registry in registries:
            self._remarks += registry.remarks.items()
            self._families.update(registry.families)
            for op, traits in registry.traits.items():
                self._added_traits[op] = self._added_traits.get(op, Trait.NONE) | traits
            self._ops.update(registry.ops)
            self._arguments.update(registry.arguments)
            self._conventions.update(registry.conventions)
        self.family = self._families.get
        """A plugin's prediction of the error, by an op's canonical name."""
        self._known: dict[str, str] = {}
        self._traits: dict[str, Trait] = {}

    def op(self, call: Call) -> str:
        """The same for `Dense`, `Linear` and `linear`, and for `add`, `add_` and `__add__`."""
        try:
            return self._known[call.op]
        except KeyError:
            bare = normal_name(call.op)
            return self._known.setdefault(call.op, self._ops.get(bare, bare))

    def traits(self, call: Call) -> Trait:
        try:
            return self._traits[call.op]
        except KeyError:
            op = self.op(call)
            return self._traits.setdefault(call.op, traits_of(op) | self._added_traits.get(op, Trait.NONE))

    def remark(self, call: Call, name: str, value: Any) -> str:
        """A clause to append, if the framework is known for this value of a setting. Else empty."""
        return next((f" ({remark})" for key, remark in self._remarks if key == (self.op(call), name, value)), "")

    def label(self, leaf: Leaf) -> str:
        label = leaf.label
        return self._arguments.get(label, label)

    def settings(self, call: Call) -> Settings:
        """A call's plain arguments, and a module's settings."""
        own = {**call.defaults, **call.settings}
        sequences: dict[str, list[Any]] = {}
        for leaf in call.leaves:
            if leaf.section not in ("input", "kwargs"):
                break
            name, _, place = leaf.label.rpartition(".")
            if leaf.plain is None or leaf.plain.type == "opaque":
                own.pop(leaf.label, None)
            elif place.isdigit() and leaf.path.count(".") > 1:
                own[name] = sequences[name] = [*sequences.get(name, ()), leaf.value]
            else:
                own[leaf.label] = leaf.value
        if call.kind != "api":  # a released dump has long integers in clear
            own = {name: conceal_identifiers(value) for name, value in own.items()}
        return self.canonical(call, own)

    def canonical(self, call: Call, own: dict[str, Any]) -> Settings:
        spelling = {self._arguments.get(name, name): name for name in own}
        values = {canonical: own[name] for canonical, name in spelling.items()}
        if convention := self._conventions.get(normal_name(call.op)) or self._conventions.get(self.op(call)):
            values = convention(values)
        return {name: (spelling.get(name, name), value) for name, value in values.items()}
