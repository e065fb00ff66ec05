"""The modules and weights of the monitored model, and the choice among them by name."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from msprobe_core.errors import did_you_mean
from msprobe_core.record.backend import HookManager
from msprobe_core.record.calls.module_tree import named_modules

log = logging.getLogger("msprobe")

_SQUASHED = [re.compile(f"{start}.*") for start in (r"layers?\.", r"embeddings?\.", "final", "output", "norm")]


@dataclass(eq=False)
class ModelPart:
    """A module or a parameter."""

    value: Any
    stage: int
    """Its virtual pipeline stage."""
    path: str
    name: str
    """Its name in the output: the path, or the end of it."""
    owner: Any = None
    """For a parameter, the module that holds it."""


class Model:
    def __init__(self, hooks: HookManager, stages: Sequence[Any], squash: bool) -> None:
        self.stages = stages
        self.modules: list[ModelPart] = []
        self.slots: list[ModelPart] = []
        """Every place that holds a parameter. A tied one has several."""
        for stage, root in enumerate(stages):
            for path, module in named_modules(hooks, root):
                self.modules.append(ModelPart(module, stage, path, path))
                for key, parameter in hooks.parameters(module).items():
                    name = f"{path}.{key}" if path else key
                    self.slots.append(ModelPart(parameter, stage, name, name, module))
        if squash:
            _squash(self.modules)
            _squash(self.slots)

    def choose_modules(self, targets: Iterable[str]) -> list[ModelPart]:
        wanted = set(targets)
        return [part for part in self.modules if wanted.intersection(_spellings(part))]

    def choose_weights(self, targets: Sequence[str]) -> list[ModelPart]:
        """The parameters under the targets, or all of them. A tied one comes once, under its first name."""
        chosen = {slot for target in targets for slot in self._under(target)}
        first: dict[int, ModelPart] = {}
        for slot in self.slots:
            if slot in chosen or not targets:
                first.setdefault(id(slot.value), slot)
        return list(first.values())

    def report_unmatched(self, targets: Iterable[str], key: str, weights_count: bool) -> None:
        for target in targets:
            if not self.choose_modules([target]) and not (weights_count and self._under(target)):
                names = [part.path for part in self.modules + self.slots * weights_count]
                bare = re.sub(r"^\d+:", "", target)
                # A wrapper such as DDP puts its own prefix before every name.
                inside = [name for name in names if name.endswith(f".{bare}")]
                hint = did_you_mean(bare, inside, 3) or did_you_mean(bare, names, 3)
                hint = hint or (f" Did you mean {inside[0]!r}?" if inside else " `print_struct` lists the modules.")
                log.warning("msprobe: %r in `%s` matches no module of the model.%s", target, key, hint)

    def _under(self, target: str) -> list[ModelPart]:
        """By whole path components if that finds any, so that `layers.1` does not take in `layers.10`."""
        for prefix in (f"{target}.", target):
            found = [slot for slot in self.slots if any(f"{name}.".startswith(prefix) for name in _spellings(slot))]
            if found:
                return found
        return []


def _spellings(part: ModelPart) -> tuple[str, ...]:
    return part.path, part.name, f"{part.stage}:{part.path}", f"{part.stage}:{part.name}"


def _squash(parts: list[ModelPart]) -> None:
    """Drop the start of each path, unless two parts would then share a name."""
    by_name: dict[tuple[int, str], list[ModelPart]] = {}
    for part in parts:
        match = next(filter(None, (pattern.search(part.path) for pattern in _SQUASHED)), None)
        by_name.setdefault((part.stage, match[0] if match else part.path), []).append(part)
    for (_, name), (part, *others) in by_name.items():
        if not others:
            part.name = name
