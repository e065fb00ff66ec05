"""Whose parameter an op's argument is, where code uses a weight without calling its module."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from msprobe_core.dump.entries import encodable
from msprobe_core.record.backend import HookManager
from msprobe_core.record.calls.module_tree import ModulePath


class WeightOwners:
    def __init__(self, hooks: HookManager, places: Sequence[ModulePath]) -> None:
        self._hooks, self._places = hooks, places

    def borrowed(self, args: Sequence[Any], path: str) -> dict[str, str]:
        """By place, the paths of the arguments that are parameters of another module than the one at `path`."""
        found = {}
        for position, argument in enumerate(args):
            if id(argument) in self._by_id:
                place, name = self._by_id[id(argument)]
                module = place.module()
                # A sharded model frees its parameters, and another object may then have the id.
                if place.path != path and module is not None and self._hooks.parameters(module).get(name) is argument:
                    found[f"input.{position}"] = encodable(f"{place.path}.{name}".lstrip("."))
        return found

    @cached_property
    def _by_id(self) -> dict[int, tuple[ModulePath, str]]:
        return {
            id(weight): (place, name)
            for place in reversed(self._places)
            if (module := place.module()) is not None
            for name, weight in self._hooks.parameters(module).items()
        }
