"""A dump that exists only in memory: one run's pieces, assembled as if one process had run one batch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from msprobe_core.compare.align.match.modules import record_name
from msprobe_core.compare.align.merge.assembly import Assembly
from msprobe_core.compare.align.structure.outline import dotted, is_output
from msprobe_core.compare.align.structure.run import Module, Run
from msprobe_core.dump.records import Call, Dump, FullTensor, Leaf, Node, ParameterGroup, Record, Tensor
from msprobe_core.numerics import fingerprint
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.row_sketch import RowSketch

_GroupSettings = tuple[int, str, dict[str, Any]]
"""A rank, the path of a parameter, and the optimizer's settings for it there."""


@dataclass
class MergedDump(Dump):
    sketches: dict[str, RowSketch] = field(default_factory=dict)
    """By origin."""

    def has_sketch(self, leaf: Leaf) -> bool:
        return leaf.origin in self.sketches

    def sketch(self, leaf: Leaf) -> RowSketch | None:
        return self.sketches.get(leaf.origin)

    def stacked_sketch(self, leaves: Sequence[Leaf]) -> RowSketch | None:
        """None unless all have rows of one kind."""
        sketches = [self.sketches[leaf.origin] for leaf in leaves]
        is_alike = len({(sketch.shape, sketch.width, sketch.exact_norms) for sketch in sketches}) == 1
        return RowSketch.concatenate([sketch[None] for sketch in sketches]) if is_alike else None

    def values(self, leaf: Leaf) -> Array | None:
        return None


class Builder:
    """Collects one run's assembled tensors, and makes records of them."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.tensors: dict[Module, dict[str, Tensor]] = defaultdict(dict)
        """By place. The weights are among them."""
        self.gradients: dict[Module, dict[str, Tensor]] = defaultdict(dict)
        self.weight_gradients: dict[Module, dict[str, Tensor]] = defaultdict(dict)
        self.updates: dict[str, dict[str, Node]] = defaultdict(dict)
        """By section, then by the parameter's path."""
        self.settings: dict[Module, dict[str, Any]] = {}
        self.calls: dict[Module, Call] = {}
        self._sketches: dict[str, RowSketch] = {}
        self.update = next((update for outline in run.outlines for update in outline.updates), None)

    def tensor(self, assembly: Assembly, sketch: RowSketch, origin: str) -> Tensor:
        """Its extremes are known only where the pieces go in whole, side by side."""
        if not assembly.is_folded:  # a vocabulary's table has all its rows in the first, which names no row
            self._sketches[origin] = sketch
        pieces = assembly.pieces
        first = max(pieces, key=lambda piece: piece.roundoff).tensor
        size = math.prod(assembly.shape)
        mean = float(sketch.sums.sum()) / size
        tensor = FullTensor(first.type, first.dtype, assembly.shape, mean=mean, norm=sketch.norm, origin=origin)
        tensor = replace(tensor, requires_grad=first.requires_grad, fingerprint=_fingerprint(sketch, assembly))
        whole = [share.piece.tensor for version in assembly.versions for share in version if assembly.takes_all(share)]
        tensor = replace(tensor, nonfinite=next((tensor.nonfinite for tensor in whole if tensor.nonfinite), None))
        extremes = [value for piece in pieces for value in (piece.tensor.max, piece.tensor.min) if value is not None]
        if size == 1 and not tensor.nonfinite:
            extremes = [mean]
        elif (
            len(extremes) < 2 * len(pieces)
            or sum(piece.size for piece in pieces) != size
            or assembly.factors is not None
        ):
            return tensor
        return replace(tensor, max=max(extremes), min=min(extremes))

    def gradient_row(self, module: Module, place: str) -> str:
        """That of the next gradient to be added."""
        count = sum(is_output(other) == is_output(place) for other in self.gradients[module])
        return f"{record_name(module, 'backward')}.{'input' if is_output(place) else 'output'}.{count}"

    def dump(self, other: "Builder", problems: list[str]) -> MergedDump:
        calls: list[Call] = []
        for root in self.run.roots:
            self._add_forward(root, calls)
        for root in reversed(self.run.roots):
            self._add_backward(root, calls)
        calls += self._optimizer_step(other)
        for index, call in enumerate(calls):
            call.index = index
        files, rates = self.run.files, None
        if files.header.removed_dropout is not None:  # how often each ran depends on the layout, so each counts once
            rates = tuple({rate for outline in self.run.outlines for rate in outline.dropout_rates})
        return MergedDump(
            files.folder,
            replace(files.header, level="L0", holds=None, loss_scale=None, removed_dropout=rates),
            calls,
            problems,
            self._sketches,
        )

    def _add_forward(self, module: Module, calls: list[Call]) -> Call | None:
        """A module of which nothing could be assembled is left to the one around it."""
        children = [call for child in module.children if (call := self._add_forward(child, calls))]
        if not children and not self.tensors[module]:
            return None
        sections: dict[str, dict[str, Node]] = defaultdict(dict)
        for place, tensor in self.tensors[module].items():
            section, _, key = place.partition(".")
            sections[section][key] = tensor
        first = module.calls[0]
        record = Record(
            input=sections["input"],
            input_kwargs=sections["kwargs"],
            parameters=sections["parameters"],
            output=sections["output"],
            module=module.path,
            source=first.source,
            settings=self.settings.get(module, {}),
        )
        call = self.calls[module] = Call.of(record_name(module), record, first.is_frame and not module.weights)
        call.children, call.stack = children, first.stack
        for child in children:
            child.parent = call
        calls.append(call)
        return call

    def _add_backward(self, module: Module, calls: list[Call]) -> None:
        for child in reversed(module.children):
            self._add_backward(child, calls)
        if (forward := self.calls.get(module)) is None:
            return
        records = []
        if by_label := self.weight_gradients[module]:
            value: Node = {label: (tensor,) for label, tensor in by_label.items()}
            records.append(Call.of(record_name(module, "parameters_grad"), Record(value=value)))
        if gradients := self.gradients[module]:
            incoming, outgoing = ([place for place in gradients if is_output(place) == end] for end in (True, False))
            record = Record(
                input=tuple(gradients[place] for place in incoming),
                output=tuple(gradients[place] for place in outgoing),
                forward=forward.name,
                gradient_of={"input": [*incoming], "output": [*outgoing]},
            )
            forward.backward = (Call.of(record_name(module, "backward"), record, forward.is_frame),)
        for call in (*records, *forward.backward):
            call.forward, call.module = forward, module.path
            calls.append(call)

    def ranks_set_otherwise(self, other: "Builder") -> list[int]:
        return sorted({rank for rank, _, _ in self._set_otherwise(other)})

    def _set_otherwise(self, other: "Builder") -> list[_GroupSettings]:
        """The optimizer's settings that differ from all of the other run's. They count over those of other ranks."""
        known = {repr(settings): settings for _, _, settings in other._group_settings()}.values()
        return [
            (rank, name, own)
            for rank, name, own in self._group_settings()
            if all(any(theirs.get(key, value) != value for key, value in own.items()) for theirs in known)
        ]

    def _group_settings(self) -> list[_GroupSettings]:
        return [
            (outline.rank, self.run.parameter_path(outline.rank, name), group.settings)
            for outline in self.run.outlines
            for update in outline.updates
            for group in update.groups
            for name in group.parameters
        ]

    def _optimizer_step(self, other: "Builder") -> list[Call]:
        if self.update is None or not self.updates:
            return []
        sections, settings = self.updates, {name: own for _, name, own in reversed(self._group_settings())}
        odd = self._set_otherwise(other)
        settings |= {name: own for _, name, own in reversed(odd)}
        updates = (
            update for outline in self.run.outlines if odd and outline.rank == odd[0][0] for update in outline.updates
        )
        names = dict.fromkeys(name for section in sections.values() for name in section)
        record = Record(
            parameters=sections["parameters"],
            gradients=sections["gradients"],
            parameters_after=sections["parameters_after"],
            groups=tuple(ParameterGroup(settings.get(first_part(name), {}), (name,)) for name in names),
            settings=next(updates, self.update).settings,
            source=self.update.source,
        )
        return [Call.of(self.update.name, record, is_frame=True)]


def _fingerprint(sketch: RowSketch, assembly: Assembly) -> bytes:
    """The rows' waves take the place of the columns' signs, so it compares only with other assembled tensors."""
    columns = sketch.sums[:, None].repeat(4, 1) if assembly.is_unordered else sketch.features[:, :4] * 2
    return fingerprint.pack(fingerprint.row_signs(0, sketch.rows) @ columns, sketch.norm)


def first_part(name: str) -> str:
    """`attn.q.weight` for the joined `attn.q+k+v.weight`."""
    head, joined, rest = name.partition("+")
    return dotted(head, rest.rpartition(".")[2]) if joined else name
