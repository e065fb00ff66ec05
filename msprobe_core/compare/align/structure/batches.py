"""Follow each batch through the ranks that work on it.

Ranks that are given the same data, pass after pass, are one replica of the model. A pass that takes what another rank
put out is a later pipeline stage of that batch.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from msprobe_core.compare.align.structure.outline import ModuleCall, Outline
from msprobe_core.compare.align.structure.pieces import Piece
from msprobe_core.errors import CannotAlign


@dataclass(eq=False)
class Pass:
    """The outermost calls that one rank makes for one batch."""

    rank: int
    calls: list[ModuleCall]
    stage: int = 0

    def walk(self) -> Iterator[ModuleCall]:
        return (inner for call in self.calls for inner in call.walk())

    @property
    def data(self) -> Piece:
        """The token ids or the samples: the first argument, or else the keyword that reaches the first weights."""
        inputs = {place: piece for place, piece in self.calls[0].inputs.items() if piece.shape and piece.size}
        if not inputs:
            raise CannotAlign(f"{self.calls[0].name} has no recorded input: record at level L0 or mix, with no filter")
        weighted = next((call for call in self.walk() if call.weights), self.calls[0])
        reaching = {piece.value for piece in weighted.inputs.values()}
        return inputs[max(inputs, key=lambda place: ("input" in place, inputs[place].value in reaching))]


@dataclass(eq=False)
class Batch:
    replica: int
    time: int
    """How many batches the replica took before it."""
    passes: list[Pass] = field(default_factory=list)
    """By stage, then in the order of the ranks."""


def find_batches(outlines: list[Outline]) -> list[Batch]:
    """By replica, then in the order of the run."""
    senders: dict[Hashable, set[int]] = defaultdict(set)
    for outline in outlines:
        for piece in (piece for call in outline.calls for piece in call.outputs):
            senders[piece.content].add(outline.rank)
    replicas: dict[Hashable, list[Batch]] = {}
    receivers: list[tuple[Pass, Hashable]] = []
    for outline in outlines:
        first, later = _passes(outline, senders)
        receivers += later[::-1]
        if first:
            batches = [Batch(len(replicas), time) for time in range(len(first))]
            for batch, replica_pass in zip(
                replicas.setdefault(tuple(forward_pass.data.content for forward_pass in first), batches), first
            ):
                batch.passes.append(replica_pass)
    if not replicas:
        raise CannotAlign(f"{outlines[0].files.folder} has no module calls: record at level L0 or mix")
    _follow([batch for batches in replicas.values() for batch in batches], receivers)
    return [batch for batches in replicas.values() for batch in _complete(batches)]


def _passes(outline: Outline, senders: dict[Hashable, set[int]]) -> tuple[list[Pass], list[tuple[Pass, Hashable]]]:
    """The passes that begin a batch, and those that go on with one, each with what it received."""
    received: dict[ModuleCall, Hashable] = {}
    own: set[Hashable] = set()
    for call in outline.calls:
        for piece in _entering(call):
            if piece.content not in own and senders[piece.content] - {outline.rank}:
                received.setdefault(call, piece.content)
        own.update(piece.content for piece in call.outputs)
    receiving = {call.path for call in received}
    passes: list[Pass] = []
    for call in outline.calls:
        if call.path in receiving or call.path == outline.calls[0].path:
            passes.append(Pass(outline.rank, []))
        passes[-1].calls.append(call)
    first = [forward_pass for forward_pass in passes if forward_pass.calls[0].path not in receiving]
    return first, [
        (forward_pass, received[forward_pass.calls[0]]) for forward_pass in passes if forward_pass.calls[0] in received
    ]


def _entering(call: ModuleCall) -> Iterator[Piece]:
    """The activations on the way to the first weights. Megatron hands a stage its input by an attribute."""
    for inner in call.walk():
        yield from (piece for piece in inner.inputs.values() if piece.is_float and piece.tensor.norm)
        if inner.weights:
            return


def _follow(batches: list[Batch], receivers: list[tuple[Pass, Hashable]]) -> None:
    """Of equal passes the last count, since a pipeline's pass to infer shapes comes first."""
    stage = 0
    while True:
        sent: dict[Hashable, list[Batch]] = defaultdict(list)
        for batch in reversed(batches):
            outputs = (
                piece
                for forward_pass in batch.passes
                if forward_pass.stage == stage
                for piece in forward_pass.calls[-1].outputs
            )
            for content in {piece.content for piece in outputs}:
                sent[content].append(batch)
        stage += 1
        waiting = []
        for receiver, content in receivers:
            joined = (batch for batch in sent[content] if (receiver.rank, stage) not in _places(batch))
            if (found := next(joined, None)) is None:
                waiting.append((receiver, content))
            else:
                receiver.stage = stage
                found.passes.append(receiver)
        if len(waiting) == len(receivers):
            return
        receivers = waiting


def _places(batch: Batch) -> set[tuple[int, int]]:
    return {(forward_pass.rank, forward_pass.stage) for forward_pass in batch.passes}


def _complete(batches: list[Batch]) -> list[Batch]:
    """A pass whose output never reached the last stage is no data."""
    last = max(batch.passes[-1].stage for batch in batches)
    kept = [batch for batch in batches if batch.passes[-1].stage == last]
    for time, batch in enumerate(kept):
        batch.time = time
    return kept
