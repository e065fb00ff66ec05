"""All ranks of a run as one model."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from msprobe_core.compare.align.structure.batches import Batch, Pass, find_batches
from msprobe_core.compare.align.structure.outline import ModuleCall, Outline, dotted, is_output
from msprobe_core.compare.align.structure.paths import chain_stages
from msprobe_core.compare.align.structure.pieces import Piece
from msprobe_core.ops.paths import prefixes

Pieces = dict[Batch, list[Piece]]
"""One tensor of a module call: for each batch, what each rank that worked on it holds."""


class Coordinates(NamedTuple):
    replica: int
    tensor: int
    """The rank's place among those that have the same batches and the same stage."""


class WeightVersions(NamedTuple):
    names: tuple[str, ...]
    """The path of the parameter, or of those that are joined in it."""
    pieces: list[Piece]


@dataclass(eq=False)
class Module:
    """One call of a module of the whole model, as all ranks and batches made it."""

    path: str
    number: int
    """How often the module was called earlier in the same pass."""
    calls: list[ModuleCall] = field(default_factory=list)
    children: "list[Module]" = field(default_factory=list)
    tensors: dict[str, Pieces] = field(default_factory=dict)
    gradients: dict[str, Pieces] = field(default_factory=dict)
    weights: dict[str, WeightVersions] = field(default_factory=dict)
    parts: "list[Module]" = field(default_factory=list)
    """The separate projections that it stands for."""

    def walk(self) -> "Iterator[Module]":
        yield self
        for child in self.children:
            yield from child.walk()


class Run:
    def __init__(self, name: str, outlines: list[Outline]) -> None:
        """The outlines are in the order in which their ranks hold shards."""
        self.name, self.outlines = name, outlines
        self.files = outlines[0].files
        self.batches = find_batches(outlines)
        self.paths = chain_stages(self.batches)
        for rank, name, _ in self.held_weights():  # their modules may not have been called, as with idle experts
            self.paths.setdefault((rank, name), self.parameter_path(rank, name))
        self.coordinates: dict[int, Coordinates] = {}
        for batch in self.batches:
            seen: Counter[int] = Counter()
            for forward_pass in batch.passes:
                self.coordinates.setdefault(forward_pass.rank, Coordinates(batch.replica, seen[forward_pass.stage]))
                seen[forward_pass.stage] += 1

    @cached_property
    def roots(self) -> list[Module]:
        """The outermost modules. `paths` must be final by now."""
        tree = _Tree(self)
        for batch in self.batches:
            for forward_pass in batch.passes:
                tree.add_pass(batch, forward_pass)
        return tree.top.children

    def held_weights(self) -> Iterator[tuple[int, str, Piece]]:
        """Each weight that a rank uses or updates, with the path that its module has there."""
        for forward_pass in (forward_pass for batch in self.batches for forward_pass in batch.passes):
            yield from (
                (forward_pass.rank, call.path, piece) for call in forward_pass.walk() for piece in call.weights.values()
            )
        for outline in self.outlines:
            for name, sections in (item for update in outline.updates for item in update.weights.items()):
                yield outline.rank, name.rpartition(".")[0], next(iter(sections.values()))

    def walk(self) -> Iterator[Module]:
        return (module for root in self.roots for module in root.walk())

    def parameter_path(self, rank: int, local: str) -> str:
        """The path in the whole model of a rank's parameter."""
        owner = next((prefix for prefix in prefixes(local) if (rank, prefix) in self.paths), "")
        return dotted(self.paths.get((rank, owner), ""), local.removeprefix(owner).lstrip("."))

    @cached_property
    def updated(self) -> dict[str, dict[str, list[Piece]]]:
        """What the optimizers hold, by the parameter's path and then by section."""
        found: dict[str, dict[str, list[Piece]]] = defaultdict(lambda: defaultdict(list))
        for outline in self.outlines:
            if outline.rank not in self.coordinates:
                continue
            firsts = {name: weight for update in outline.updates[::-1] for name, weight in update.weights.items()}
            for name, sections in firsts.items():
                for section, piece in sections.items():
                    found[self.parameter_path(outline.rank, name)][section].append(piece)
        return {name: dict(sections) for name, sections in found.items()}

    @cached_property
    def contributions(self) -> dict[str, list[Piece]]:
        """What the backward passes gave to each parameter's gradient, by its path."""
        found: dict[str, list[Piece]] = defaultdict(list)
        for outline in self.outlines:
            for name, pieces in outline.contributions.items():
                found[self.parameter_path(outline.rank, name)] += pieces
        return dict(found)

    @cached_property
    def has_gradients(self) -> bool:
        return any(module.gradients for module in self.walk())

    @property
    def is_inference(self) -> bool:
        """Whether it is known that no backward pass could follow."""
        pieces = (piece for module in self.walk() for piece in module.calls[0].outputs if piece.is_float)
        return all(piece.tensor.requires_grad is False for piece in pieces if piece.size > 1 and len(piece.shape) > 1)

    @property
    def update_name(self) -> str:
        return next((update.name for outline in self.outlines for update in outline.updates), "")


class _Tree:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.top = Module("", 0)
        self._modules: dict[tuple[str, int], Module] = {}
        self._stages: dict[Batch, dict[str, set[int]]] = {batch: defaultdict(set) for batch in run.batches}
        for batch, stages in self._stages.items():
            for forward_pass in batch.passes:
                for call in forward_pass.walk():
                    stages[run.paths[forward_pass.rank, call.path]].add(forward_pass.stage)

    def add_pass(self, batch: Batch, forward_pass: Pass) -> None:
        counts: Counter[str] = Counter()
        pending = [(call, self.top) for call in reversed(forward_pass.calls)]
        while pending:
            call, parent = pending.pop()
            path = self._run.paths[forward_pass.rank, call.path]
            if (module := self._modules.get((path, counts[path]))) is None:
                module = self._modules[path, counts[path]] = Module(path, counts[path])
                parent.children.append(module)
            counts[path] += 1
            self._add(module, batch, forward_pass, call)
            pending += [(child, module) for child in reversed(call.children)]

    def _add(self, module: Module, batch: Batch, forward_pass: Pass, call: ModuleCall) -> None:
        """A module that spans stages has the inputs of the first and the outputs of the last."""
        module.calls.append(call)
        stages = self._stages[batch][module.path]
        for found, given in ((module.tensors, call.tensors), (module.gradients, call.gradients)):
            for place, piece in given.items():
                if forward_pass.stage == (max(stages) if is_output(place) else min(stages)):
                    found.setdefault(place, {}).setdefault(batch, []).append(piece)
        for label, piece in call.weights.items():
            weight = module.weights.setdefault(label, WeightVersions((dotted(module.path, label),), []))
            if all(known.rank != forward_pass.rank for known in weight.pieces):
                weight.pieces.append(piece)
