"""Check the results that have no rows to assemble, such as a loss or a pooled output, by their totals."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msprobe_core.account import Doubt
from msprobe_core.compare.align.match.sequences import Arrangement
from msprobe_core.compare.align.match.streams import NONE
from msprobe_core.compare.align.merge.merger import Merger
from msprobe_core.compare.align.structure.outline import is_output
from msprobe_core.compare.align.structure.pieces import Piece
from msprobe_core.compare.align.structure.run import Run
from msprobe_core.numerics.dtypes import roundoff

_SAME_WORK = "record the same work in both"
_GAIN = 2.0  # on the root of the unit roundoff: a result keeps half of its digits


class _WholeResult(NamedTuple):
    """One result of a run, from all its batches and ranks. Copies count once."""

    name: str
    pieces: list[Piece]

    @classmethod
    def of(cls, name: str, pieces: list[Piece]) -> "_WholeResult":
        return cls(name, list({piece.content: piece for piece in pieces}.values()))

    @property
    def is_number(self) -> bool:
        return all(piece.size == 1 for piece in self.pieces)

    @property
    def numbers(self) -> list[float]:
        return [piece.tensor.mean or 0.0 for piece in self.pieces]

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def norm(self) -> float:
        return math.hypot(*(piece.tensor.norm or 0.0 for piece in self.pieces))

    @property
    def total(self) -> float:
        return sum((piece.tensor.mean or 0.0) * piece.size for piece in self.pieces)


class WholeResults:
    """For runs whose weights' gradients were not compared. Those would judge all code after the model."""

    def __init__(self, merger: Merger, noise: Mapping[str, float]) -> None:
        """`noise` has the `magnitudes` of a second golden run, whose differences from the first are no fault."""
        self._merger, self._noise = merger, noise
        self.magnitudes: dict[str, float] = {}
        """Of the golden results, by the names of the target's."""
        self._sides = merger.tokens.target, merger.tokens.golden
        self.doubts: list[Doubt] = []
        self.notes: list[str] = []
        self.has_proof = False
        """Whether a result over all tokens agrees, which shows that the tokens of one run only have no effect."""
        activations = (piece for run in merger.runs for module in run.walk() for piece in module.calls[0].outputs)
        self._rounding = _GAIN * math.sqrt(max(roundoff("float32"), *(piece.roundoff for piece in activations)))
        self._limit = self._rounding
        for ours, theirs in self._unassembled_outputs():
            self._check(ours, theirs)
        self._check_ends()

    def _unassembled_outputs(self) -> Iterator[tuple[_WholeResult, _WholeResult]]:
        module = self._merger.outermost
        if module not in self._merger.counterparts:
            return
        other = self._merger.counterparts[module].module
        for place in filter(is_output, module.tensors):
            if place in other.tensors and place not in self._merger.builders[0].tensors[module]:
                ours, theirs = (
                    [piece for pieces in side.tensors[place].values() for piece in pieces] for side in (module, other)
                )
                name = f"{place} of {module.path or 'the model'}"
                yield _WholeResult.of(name, ours), _WholeResult.of(name, theirs)

    def _check_ends(self) -> None:
        decodes = any(side.steps for side in self._sides)
        scores = all(any(outline.choices for outline in run.outlines) for run in self._merger.runs)
        ours, theirs = (_ends(run, without_choices=decodes and scores) for run in self._merger.runs)
        if len(ours) == len(theirs):
            for pair in zip(ours, theirs):
                self._check(*pair)
            return
        target, golden = self._merger.runs
        is_other_job = decodes or target.has_gradients != golden.has_gradients
        for run, own, others in zip(self._merger.runs, (ours, theirs), (theirs, ours)):
            for result in own:
                if any(self._agree(result, other) for other in others):
                    continue
                message = f"only the {run.name} run ends in {result.name}, which is unchecked"
                # No doubt if one run samples and the other scores, or if it is a number that is only logged.
                if is_other_job or (result.is_number and not others):
                    self.notes.append(message)
                else:
                    self.doubts.append(Doubt("unpaired_result", message, _SAME_WORK))

    def _check(self, ours: _WholeResult, theirs: _WholeResult) -> None:
        first = self.magnitudes[ours.name] = abs(theirs.total) if theirs.is_number else theirs.norm
        second = self._noise.get(ours.name, first)
        self._limit = max(self._rounding, _GAIN * abs(first - second) / (max(first, second) or 1.0))
        if self._agree(ours, theirs):
            self.has_proof = self.has_proof or not ours.is_number or ours.size == theirs.size == 1
            if ours.is_number and not self._are_shares(ours, theirs):
                self.notes.append(f"{ours.name} is over other batches in each run, so only its range was compared")
        elif self._holds_other_tokens(ours, theirs):
            self.notes.append(f"{ours.name} was not compared, since it holds other tokens in each run")
        elif ours.is_number and theirs.is_number:
            here, there = (", ".join(f"{number:.4g}" for number in side.numbers[:4]) for side in (ours, theirs))
            message = f"{ours.name} is {here} here, and {there} in the golden run"
            self.doubts.append(Doubt("result_differs", message, "check how the batches' values are put together"))
        else:
            message = (
                f"{ours.name} has {ours.size:,} elements of norm {ours.norm:.4g} here, and {theirs.size:,} of norm"
                f" {theirs.norm:.4g} in the golden run"
            )
            self.doubts.append(Doubt("result_differs", message, "compare runs of one shape to find the call"))

    def _agree(self, ours: _WholeResult, theirs: _WholeResult) -> bool:
        if ours.is_number and theirs.is_number:
            return self._numbers_agree(ours, theirs)
        norm = max(ours.norm, theirs.norm)
        return (
            ours.size == theirs.size
            and abs(ours.norm - theirs.norm) <= self._limit * norm
            and abs(ours.total - theirs.total) <= self._limit * norm * math.sqrt(ours.size)
        )

    def _numbers_agree(self, ours: _WholeResult, theirs: _WholeResult) -> bool:
        """The batches' numbers are either shares of one sum, or means. A mean of means lies between them."""
        if self._are_shares(ours, theirs):
            return True
        first, second = ours.numbers, theirs.numbers
        slack = self._limit * max(map(abs, first + second))
        return max(min(first), min(second)) <= min(max(first), max(second)) + slack

    def _are_shares(self, ours: _WholeResult, theirs: _WholeResult) -> bool:
        return abs(ours.total - theirs.total) <= self._limit * max(abs(ours.total), abs(theirs.total))

    def _holds_other_tokens(self, *results: _WholeResult) -> bool:
        """Whether the results cannot agree: they have a value for each padded position, or for each decoding step."""
        if any(side.steps or side.leftovers.missing or side.leftovers.repeated for side in self._sides):
            return True
        return any(_keeps_padding(result, side) for result, side in zip(results, self._sides))


def _keeps_padding(result: _WholeResult, side: Arrangement) -> bool:
    """Whether an axis of the result is as long as a padded batch's tokens, or one short, as shifted labels make it."""
    lengths = set()
    for grid in side.grids.values():
        if (grid == NONE).any():
            rows, columns = grid.shape
            lengths |= {columns, columns - 1, rows * columns, rows * (columns - 1)}
    return any(length in piece.shape for piece in result.pieces for length in lengths if length > 1)


def _ends(run: Run, without_choices: bool) -> list[_WholeResult]:
    """What the program computes from the model's outputs: one result for each place in its code.

    Its choices of tokens may be left to the comparison of log-probabilities.
    """
    by_place: dict[tuple[str, str, bool], list[Piece]] = defaultdict(list)
    for outline in run.outlines:
        chosen = {choice.result.value for choice in outline.choices if without_choices}
        for end in (end for end in outline.ends if end.piece.size and end.piece.value not in chosen):
            by_place[end.op, end.source, end.piece.size == 1].append(end.piece)
    return [_WholeResult.of(f"the result of {op} at {source}", pieces) for (op, source, _), pieces in by_place.items()]
