"""Compare the log-probabilities that two runs give the tokens of one text, and how each arrives at them."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

import numpy as np

from msprobe_core.compare.align.choices.flow import Kind, TokenChoice
from msprobe_core.compare.align.choices.twins import choosers, histories, neighbours
from msprobe_core.compare.align.match.sequences import TokenMap
from msprobe_core.compare.align.match.streams import NONE
from msprobe_core.compare.align.merge.assembly import Assembly, Pair
from msprobe_core.compare.align.merge.merger import Merger
from msprobe_core.compare.align.structure.outline import is_output
from msprobe_core.compare.align.structure.run import Run
from msprobe_core.compare.verdict import Result
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.row_sketch import RESOLUTION

_GAIN = 4.0  # on the rounding of the largest logit; a token's logit and the total are each off by a few times that


class LogProbsResult(Result):
    """`error` is the largest difference of a token's log-probability."""

    tokens: int
    min_ratio: float
    max_ratio: float
    """Of the importance ratio: the scoring run's probability over the sampling run's."""
    kl: float
    """An estimate of the sampling run's KL divergence from the scoring run, for each token."""


class RunChoices:
    """What one run makes of each common token's logits. NaN is unknown."""

    def __init__(self, run: Run, tokens_of: dict[Hashable, Array], count: int) -> None:
        self.values, self.scale, self.removed, self.shift = np.full((4, count), np.nan)
        self.made_by = np.full(count, NONE)
        """An index of `choices`."""
        found = (choice for outline in run.outlines for choice in outline.choices)
        self.choices = sorted(found, key=lambda choice: get_args(Kind).index(choice.kind))
        """What a run reports counts over what it samples from, and so comes later."""
        totals = np.full(count, np.nan)
        has_total = np.zeros(count, bool)
        for number, choice in enumerate(self.choices):
            tokens = _tokens_of_rows(choice, tokens_of)
            kept = (tokens != NONE) & (has_total[tokens] if choice.kind == "logit" else True)
            tokens, values = tokens[kept], choice.values[kept]
            if choice.kind == "total":
                totals[tokens], has_total[tokens] = values, True
                values = np.full(len(tokens), np.nan)
            self.values[tokens] = values - totals[tokens] if choice.kind == "logit" else values
            if choice.kind != "rescaled":  # a factor after the softmax is no temperature
                self.scale[tokens], self.removed[tokens] = choice.rows["scale"][kept], choice.rows["removed"][kept]
            self.shift[tokens], self.made_by[tokens] = choice.shifts[kept], number


@dataclass
class LogProbs:
    tokens: TokenMap
    logits: Pair
    sides: tuple[RunChoices, RunChoices]

    @classmethod
    def of(cls, merger: Merger) -> "LogProbs | None":
        """None unless the runs have logits in common, and both compute probabilities from theirs."""
        tensors = merger.builders[0].tensors[merger.outermost]
        outputs = (merger.merged[tensor.origin].pair for place, tensor in tensors.items() if is_output(place))
        logits = next((pair for pair in outputs if pair.tokens is not None and pair.target.width > 1), None)
        if logits is None or logits.tokens is None:
            return None
        target, golden = (
            RunChoices(run, _tokens_by_piece(side, logits.tokens), merger.tokens.count)
            for run, side in zip(merger.runs, logits[:2])
        )
        found = cls(merger.tokens, logits, (target, golden))
        return found if all((side.made_by != NONE).any() for side in found.sides) else None

    @cached_property
    def common(self) -> Array:
        """The tokens at which both runs have probabilities for the same next token."""
        is_made = (self.sides[0].made_by != NONE) & (self.sides[1].made_by != NONE)
        return np.flatnonzero(is_made & _has_known_successor(self.tokens))

    @cached_property
    def compared(self) -> Array:
        """Those for which both dumps hold the value."""
        is_unknown = np.isnan(self.sides[0].values) | np.isnan(self.sides[1].values)
        return np.asarray(self.common[~is_unknown[self.common]])

    @property
    def differences(self) -> Array:
        return np.asarray(np.subtract(*self.pairs))

    @cached_property
    def pairs(self) -> Array:
        """The target's values for the compared tokens, and the golden ones.

        An engine may move its rows unseen, so they are not followed where that alone would exceed the bound.
        """
        values = [np.maximum(side.values, math.log(np.finfo("f4").tiny)) for side in self.sides]
        nearest = self._sorted_pairs(values, self.tokens.symbol, self.tokens.position)
        followed = self._followed_pairs(values)
        errors = [abs(np.subtract(*pairs)).max(initial=0.0) for pairs in (nearest, followed)]
        is_doubtful = len(self.compared) and errors[0] <= self._bound < errors[1]
        return nearest if is_doubtful else followed

    def _followed_pairs(self, values: list[Array]) -> Array:
        """Twins are told apart by the rows in which they go on, and else compared in sorted order."""
        history = histories(self.tokens)
        is_known = np.ones(self.tokens.count, bool)
        followed = []
        for own, side in zip(values, (self.tokens.target, self.tokens.golden)):
            chooser = choosers(self.tokens, side, history) if side.steps else np.arange(self.tokens.count)
            is_known &= np.isin(chooser, self.compared)
            followed.append(own[chooser])
        is_open = np.isin(history[self.compared], history[self.compared[~is_known[self.compared]]])
        return np.where(is_open, self._sorted_pairs(values, history), np.stack(followed)[:, self.compared])

    def _sorted_pairs(self, values: list[Array], *keys: Array) -> Array:
        """Tokens with equal `keys` are paired in the order of their values."""
        ours, theirs, *groups = (array[self.compared] for array in (*values, *keys))
        order, other_order = np.lexsort((ours, *groups)), np.lexsort((theirs, *groups))
        partners = np.empty(len(order))
        partners[order] = theirs[other_order]
        return np.stack([ours, partners])

    @cached_property
    def result(self) -> LogProbsResult | None:
        if not len(self.compared):
            return None
        is_golden_sampling = self.tokens.golden.steps and not self.tokens.target.steps
        log_ratios = self.differences if is_golden_sampling else -self.differences
        return LogProbsResult(
            error=float(abs(log_ratios).max()),
            bound=self._bound,
            tokens=len(log_ratios),
            min_ratio=math.exp(log_ratios.min()),
            max_ratio=math.exp(log_ratios.max()),
            kl=float(np.mean(np.expm1(log_ratios) - log_ratios)),
        )

    @cached_property
    def _bound(self) -> float:
        """What the measured error of the logits explains, with the rounding of the ops after them."""
        ours, theirs = self.logits.sketches()
        measured = (ours.distances(theirs) / np.maximum(theirs.norms, theirs.norms.mean() or 1.0)).max()
        pieces = [*self.logits.target.pieces, *self.logits.golden.pieces]
        results = [choice.result for side in self.sides for choice in side.choices if choice.result.is_float]
        error = max(measured, RESOLUTION, *(piece.roundoff for piece in pieces + results))
        largest = max(abs(extreme or 0.0) for piece in pieces for extreme in (piece.tensor.max, piece.tensor.min))
        scale = np.nanmax([1.0, *(abs(side.scale[self.compared]).max() for side in self.sides)])
        return float(error * (_GAIN * largest * scale + math.log(self.logits.target.width)))


def _tokens_by_piece(logits: Assembly, tokens: Array) -> dict[Hashable, Array]:
    """The token of each row of each piece that has the whole vocabulary."""
    found: dict[Hashable, Array] = {}
    for piece, axes, taken, rows, _, _ in (share for version in logits.versions for share in version):
        if piece.shape[-1] == logits.width and len(axes) == len(piece.shape) - 1:
            numbers = np.arange(piece.size // logits.width).reshape(piece.shape[:-1]).transpose(axes).ravel()
            found.setdefault(piece.value, np.full(len(numbers), NONE))[numbers[taken]] = tokens[rows]
    return found


def _tokens_of_rows(choice: TokenChoice, tokens_of: dict[Hashable, Array]) -> Array:
    tokens = np.full(len(choice.rows), NONE)
    for number in np.unique(choice.rows["logits"]):
        if (known := tokens_of.get(choice.logits[number].value)) is not None:
            is_own = choice.rows["logits"] == number
            tokens[is_own] = known[choice.rows["row"][is_own]]
    return tokens


def _has_known_successor(tokens: TokenMap) -> Array:
    """Whether both runs go on from each token with the same one.

    What an engine samples after a part of a prompt is dropped. What it samples last is never fed, and is taken to be
    the token that only the other run has.
    """
    before, after = neighbours(tokens)
    sides = tokens.target, tokens.golden
    sequences = tokens.count - len(before)
    ends_alike = any(
        side.steps and not side.leftovers.steps and other.leftovers.last.total() == sequences
        for side, other in (sides, sides[::-1])
    )
    is_known = np.full(tokens.count, bool(ends_alike))
    is_known[before] = True
    for side in sides:
        is_known[before[(side.batch[before] != side.batch[after]) & ~side.is_step[after]]] = False
    return is_known
