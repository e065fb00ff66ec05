"""What is kept of a rank while the other ranks are read: an index of its module calls and its optimizer steps."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from msprobe_core.compare.align.choices.flow import LogitsFlow, TokenChoice
from msprobe_core.compare.align.structure.pieces import Piece
from msprobe_core.compare.pair.ends import last_values
from msprobe_core.compare.pair.leaves import gradient_of
from msprobe_core.compare.pair.run import Side
from msprobe_core.compare.pair.vocabulary import Vocabulary
from msprobe_core.dump.records import Call, Dump, Leaf, ParameterGroup
from msprobe_core.dump.schema import UNOBSERVED_UPDATE
from msprobe_core.ops.aliases import PYTORCH

UPDATE_SECTIONS = ("parameters", "gradients", "parameters_after")
_OTHER_END = {"input": "output", "output": "input"}


@dataclass(eq=False, slots=True)
class ModuleCall:
    name: str
    path: str
    is_frame: bool
    source: str
    stack: Sequence[str]
    settings: dict[str, Any]
    children: "list[ModuleCall]"
    tensors: dict[str, Piece]
    """Its inputs and outputs, by their place in the record."""
    gradients: dict[str, Piece]
    """By the place of the tensor that they belong to."""
    weights: dict[str, Piece]

    @property
    def inputs(self) -> dict[str, Piece]:
        return {place: piece for place, piece in self.tensors.items() if not is_output(place)}

    @property
    def outputs(self) -> list[Piece]:
        return [piece for place, piece in self.tensors.items() if is_output(place)]

    def walk(self) -> "Iterator[ModuleCall]":
        """This call and all inside it, in the order in which they began."""
        yield self
        for child in self.children:
            yield from child.walk()


def is_output(place: str) -> bool:
    return place.startswith("output")


@dataclass
class OptimizerUpdate:
    name: str
    source: str
    settings: dict[str, Any]
    groups: tuple[ParameterGroup, ...]
    weights: dict[str, dict[str, Piece]]
    """By the parameter's path, then by section."""


class End(NamedTuple):
    """A value that the program computes from the model's outputs, and from which it computes nothing."""

    op: str
    source: str
    piece: Piece


@dataclass
class Outline:
    """One rank, over the steps that are compared as one."""

    rank: int
    files: Dump
    calls: list[ModuleCall] = field(default_factory=list)
    """The outermost ones."""
    updates: list[OptimizerUpdate] = field(default_factory=list)
    contributions: dict[str, list[Piece]] = field(default_factory=lambda: defaultdict(list))
    """By the parameter's path, what each backward pass gave to its gradient."""
    ends: list[End] = field(default_factory=list)
    choices: list[TokenChoice] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    dropout_rates: set[float | None] = field(default_factory=set)
    """Those of the dropouts that were switched off, anywhere in the rank."""

    @property
    def updates_twice(self) -> bool:
        names = [name for update in self.updates for name in update.weights]
        return len(set(names)) < len(names)

    @classmethod
    def of(cls, rank: int, steps: Iterator[Dump]) -> "Outline":
        outline = None
        for dump in steps:
            files = replace(dump, calls=[])
            outline = outline or cls(rank, files)
            _OutlineReader(outline, dump, files).read()
        assert outline is not None
        return outline


class _OutlineReader:
    def __init__(self, outline: Outline, dump: Dump, files: Dump) -> None:
        self._outline, self._dump, self._files = outline, dump, files
        self._children = Side(dump, Vocabulary(()), with_apis=False).children

    def read(self) -> None:
        outline = self._outline
        outline.problems += [*self._dump.problems, *(message for message, _ in self._dump.header.doubts)]
        outline.dropout_rates.update(self._dump.header.removed_dropout or ())
        outline.dropout_rates.update(rate for call in self._dump.calls for rate in call.form.removed_dropout)
        outline.calls += map(self._module_call, self._children[None])
        outline.choices += LogitsFlow(Side(self._dump, Vocabulary([PYTORCH])), self._piece).choices()
        for leaf in last_values(Side(self._dump, Vocabulary(()))):
            if leaf.is_float:
                outline.ends.append(End(leaf.call.op, leaf.call.source, self._piece(leaf)))
        for call in self._dump.calls:
            if call.kind == "optimizer":
                weights: dict[str, dict[str, Piece]] = defaultdict(dict)
                for leaf in call.tensors(*UPDATE_SECTIONS):
                    weights[leaf.path.partition(".")[2]][leaf.section] = self._piece(leaf)
                if call.op == UNOBSERVED_UPDATE and outline.updates:
                    _extend_update(outline.updates, weights)
                else:
                    outline.updates.append(OptimizerUpdate(call.name, call.source, call.settings, call.groups, weights))
            elif call.kind == "parameters_grad":
                for leaf in call.tensors("output"):
                    outline.contributions[dotted(call.module, leaf.path)].append(self._piece(leaf))

    def _module_call(self, call: Call) -> ModuleCall:
        tensors = {leaf.path: self._piece(leaf) for leaf in call.tensors("input", "kwargs", "output")}
        gradients = {}
        recorded = call.backward[0].tensors("input", "output") if call.backward else []
        for leaf in recorded:
            place = gradient_of(leaf)
            if place is None:  # mindstudio-probe's gradients stand in the order of their tensors
                place = leaf.path.replace(leaf.section, _OTHER_END[leaf.section])
                if place not in tensors or tensors[place].shape != leaf.tensor.shape:
                    continue
            gradients[place] = self._piece(leaf)
        return ModuleCall(
            name=call.name,
            path=call.module,
            is_frame=call.is_frame,
            source=call.source,
            stack=call.stack,
            settings=call.settings,
            children=[self._module_call(child) for child in self._children.get(call, ())],
            tensors=tensors,
            gradients=gradients,
            weights={leaf.label: self._piece(leaf) for leaf in call.tensors("parameters")},
        )

    def _piece(self, leaf: Leaf) -> Piece:
        return Piece(self._outline.rank, leaf.call.name, leaf.tensor, self._files)


def _extend_update(updates: list[OptimizerUpdate], changed: dict[str, dict[str, Piece]]) -> None:
    """What other code does to a weight beside the optimizer's step is part of that weight's update."""
    for path, sections in changed.items():
        update = next((update for update in updates if path in update.weights), updates[-1])
        update.weights.setdefault(path, {}).update(sections)


def dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))
