"""Follow one rank of two traces step by step, and find what departs first."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from msprobe_core.account import Doubt
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.traces.course import Course
from msprobe_core.compare.traces.jumps import LASTING, JumpFinder, TracedErrors
from msprobe_core.compare.traces.optimizer_settings import COUNT, GroupSettings
from msprobe_core.compare.traces.partners import PairedReadings, WeightPartners, batch_error
from msprobe_core.compare.traces.recent import PARTED, RecentValues
from msprobe_core.compare.verdict import Cause
from msprobe_core.dump.trace import FIRST_STATE, GRADIENT, UPDATE, WEIGHT, StepOfTrace
from msprobe_core.numerics.dtypes import Array

Phase = Literal["forward", "backward", "optimizer"]
RULES: dict[str, Phase] = {
    "weight": "forward",
    "input_data": "forward",
    "removed_dropout": "forward",
    "loss": "forward",
    "received_gradient": "backward",
    "optimizer_setting": "optimizer",
    "optimizer_state": "optimizer",
    "weight_update": "optimizer",
    "exact": "optimizer",
}
"""In the order of a step: each can make those after it depart."""

_FROM_ONE_CHECKPOINT = "start both runs from one checkpoint of step {} or earlier, and trace them again"


def _other_dropout(ours: list[float] | None, theirs: list[float] | None) -> str:
    """Where both runs have dropout switched off, no value shows a wrong rate, or a model left in evaluation mode."""
    if ours is None or theirs is None:
        return ""
    here, there = (" and ".join(f"at a rate of {rate:.4g}" for rate in rates) for rates in (ours, theirs))
    if here == there:
        return ""
    message = f"dropout would run {here or 'nowhere'} here, and {there or 'nowhere'} in the golden run"
    return message if here and there else f"{message}: look for an eval() without a train()"


class RankWalk:
    def __init__(
        self, partners: WeightPartners, rank: int, roundoff: float, continuity: str, same_batches: bool
    ) -> None:
        """`same_batches` is false where the runs divide their batches among different numbers of ranks."""
        self.doubts: dict[str, Doubt] = {}
        self.first_difference: int | None = None
        self.parted_at: int | None = None
        """From here on, rounding may explain any error. Batches, settings and lost state are still compared."""
        self.compared = 0
        self.has_gradients = self.has_other_batches = False
        self._partners, self._rank, self._same_batches = partners, rank, same_batches
        self._arithmetic = roundoff, continuity
        self._jumps = JumpFinder(partners, *self._arithmetic)
        self._batch_errors = RecentValues()
        self._batches_agreed = False
        self._settings = GroupSettings()
        self._step = -2
        self._follows_unseen_steps = False

    def compare(self, target: StepOfTrace, golden: StepOfTrace, course: Course) -> Cause | None:
        self._follows_unseen_steps = target.number != self._step + 1 and min(target.number, golden.number) > 0
        if target.number != self._step + 1:
            self._jumps = JumpFinder(self._partners, *self._arithmetic)
        self._step = target.number
        if target.held.lost or golden.held.lost:
            self._doubt("lost_values", "some of the step could not be read", "see the run's log")
        if not (target.header.weights and golden.header.weights):
            return self._without_update(target, golden)
        paired = self._partners.pair(target, golden)
        if not len(paired.rows):
            return None
        if not self.compared:
            self._jumps.note_golden_dtypes(paired.rows, [golden.header.weights[n].dtype for n in paired.positions[1]])
        self.compared += len(paired.rows)
        self.has_gradients |= bool(target.held.settings and golden.held.settings)
        has_losses = target.held.loss is not None and golden.held.loss is not None and self._same_batches
        losses = (target.held.loss or 0.0, golden.held.loss or 0.0) if has_losses else (0.0, 0.0)
        loss_jumps = self._jumps.loss_jumps(*losses)
        measured = self._jumps.measure(paired)
        if self.first_difference is None and (measured.errors.any() or losses[0] != losses[1]):
            self.first_difference = self._step
        shown = measured.errors[:, GRADIENT if self.has_gradients else WEIGHT]
        is_noise = (measured.recent[:, GRADIENT] > PARTED) | (self._batch_errors.count == 0)
        course.add_errors(self._step, paired.rows, np.where(is_noise, shown / measured.faintness, shown))
        if self.parted_at is not None:
            measured.jumped[:], loss_jumps = False, False
        self._mark_nonfinite(paired, measured)
        cause = next(self._causes(target, golden, paired, measured, losses if loss_jumps else None), None)
        if self.parted_at is None and measured.has_lasted:
            message = (
                "the gradients' error jumps and stays, though by no more than a ReLU or a router that flips explains"
            )
            self._doubt("lasting_jump", message, "record that step in full", self._step - LASTING + 1)
        if self.parted_at is None and self._jumps.usual_error > PARTED:
            self._part("rounding has grown until the gradients differ by a third, which would hide a fault")
        return cause

    def _causes(
        self,
        target: StepOfTrace,
        golden: StepOfTrace,
        paired: PairedReadings,
        measured: TracedErrors,
        losses: tuple[float, float] | None,
    ) -> Iterator[Cause]:
        """In the order of `RULES`. `losses` are given if they have jumped."""
        jumped, rows = measured.jumped, paired.rows
        is_first = self._batch_errors.count == 0
        other_batch = self._other_batch(target, golden, departs=losses is not None or bool(jumped[:, GRADIENT].any()))
        if self._follows_unseen_steps and jumped[:, WEIGHT].any():
            self._part("the weights differ after steps that were not traced", "untraced_steps")
            return
        if jumped[:, WEIGHT].any():
            when = "from the start" if is_first else "after a change that no optimizer's step was seen to make"
            yield self._of_weights("weight", f"{{}} differs {when}", measured, rows, WEIGHT)
        if other_batch:
            yield self.cause("input_data", "the model is given another batch")
        if message := _other_dropout(target.held.removed_dropout, golden.held.removed_dropout):
            yield self.cause("removed_dropout", message)
        if losses is not None:
            message = f"the loss is {losses[0]:.6g} here and {losses[1]:.6g} in the golden run"
            if is_first and not jumped[:, GRADIENT].any():
                self._doubt("result_differs", f"{message}, though the gradients agree", "record this step in full")
            else:
                yield self.cause("loss", f"{message}: the forward pass or the labels differ")
        if jumped[:, GRADIENT].any():
            yield self._of_weights("received_gradient", "the gradient of {} differs", measured, rows, GRADIENT)
        yield from self._of_optimizer(target, golden, paired, measured)

    def _other_batch(self, target: StepOfTrace, golden: StepOfTrace, departs: bool) -> bool:
        """Batches that differ from the first step on, as by their padding, are to blame only if more departs."""
        error = batch_error(target.held.batch, golden.held.batch) if self._same_batches else math.nan
        # The input of one model may be the output of another, and drift as that does.
        drift = c.GAIN * float(self._batch_errors.largest())
        agrees = error < 1 and error <= drift + max(c.OP_ROUNDINGS * self._arithmetic[0], c.LIBRARY)
        is_cause = not agrees and (self._batches_agreed or (departs and not math.isnan(error)))
        self._batch_errors.add(error if agrees else 0.0)
        self._batches_agreed = agrees
        self.has_other_batches |= not agrees and not is_cause
        return is_cause

    def _of_optimizer(
        self, target: StepOfTrace, golden: StepOfTrace, paired: PairedReadings, measured: TracedErrors
    ) -> Iterator[Cause]:
        others = list(self._settings.differences(target, golden, paired.positions))
        for other in (other for other in others if other.key != COUNT):
            yield self.cause("optimizer_setting", str(other), other.weight, evidence={other.key: other.values})
        for place, state in enumerate(self._partners.states, FIRST_STATE):
            has_ours, has_theirs = (readings[:, place, -1].any() for readings in (paired.target, paired.golden))
            if has_ours != has_theirs:
                run = "here and not in the golden run" if has_theirs else "in the golden run and not here"
                yield self.cause("optimizer_state", f"the optimizer's {state} is empty {run}: its state was lost")
            if measured.jumped[:, place].any():
                message = f"the optimizer's {state} of {{}} differs"
                yield self._of_weights("optimizer_state", message, measured, paired.rows, place)
        for other in others:
            yield self.cause("optimizer_state", str(other), other.weight, evidence={other.key: other.values})
        if measured.jumped[:, UPDATE].any():
            yield self._of_weights("weight_update", "the update of {} differs", measured, paired.rows, UPDATE)

    def _mark_nonfinite(self, paired: PairedReadings, measured: TracedErrors) -> None:
        ours, theirs = (~np.isfinite(readings[..., -1]) for readings in (paired.target, paired.golden))
        measured.jumped[ours != theirs] = True
        if (ours & theirs).any():
            self._doubt("nonfinite", "both runs have NaN or Inf", "record this step, and run `msprobe overflow_check`")

    def _without_update(self, target: StepOfTrace, golden: StepOfTrace) -> Cause | None:
        """Gradients are being accumulated, or a loss scaler has skipped the step."""
        if self._other_batch(target, golden, departs=False):
            return self.cause("input_data", "the model is given another batch")
        if bool(target.header.weights) == bool(golden.header.weights):
            return None
        idle, run = (golden, "the golden run") if target.header.weights else (target, "the target")
        if not idle.held.scaled:
            return self.cause("weight_update", f"only {run} makes no update in this step")
        if self.parted_at is None:
            self._part(f"the loss scaler of {run} alone has skipped an update", "skipped_update")
        return None

    def _of_weights(self, rule: str, message: str, measured: TracedErrors, rows: Array, place: int) -> Cause:
        """A wrong gradient flows back into all earlier layers, so the last of those that depart strongly is named."""
        errors = np.where(measured.jumped[:, place], np.nan_to_num(measured.errors[:, place], nan=np.inf), -1)
        strong = np.flatnonzero(errors >= errors.max() / 2)
        chosen = strong[-1] if place == GRADIENT else errors.argmax()
        name, others = self._partners.names[rows[chosen]], int(measured.jumped[:, place].sum()) - 1
        error, recent, ratio = (
            float(errors[chosen]),
            float(measured.recent[chosen, place]),
            measured.ratios[chosen, place],
        )
        message = message.format(name)
        if math.isinf(error):
            message += ": it has NaN or Inf in one run only"
        else:
            error = float(measured.own_errors[chosen, place])
            message += f": its error is about {error:.1e}"  # a trace has only a few projections
            if self._batch_errors.count > 1:
                message += f", after at most {recent:.1e} in the steps before"
            if place != WEIGHT and abs(ratio - 1) > max(error / 2, 0.01):
                message += f", and its norm is {ratio:.3g} times the golden one"
        message += f"; {others} more of the {len(rows)} weights too" if others else ""
        return self.cause(rule, message, name, error, {"weight": name, "recent_error": recent, "weights": others + 1})

    def cause(
        self, rule: str, message: str, weight: str = "", error: float = 0.0, evidence: dict[str, Any] | None = None
    ) -> Cause:
        return Cause(
            step=self._step,
            rank=self._rank,
            phase=RULES[rule],
            module=weight.rpartition(".")[0],
            record="",
            golden_record=None,
            source="",
            input_error=0.0,
            output_error=error,
            message=message,
            rule=rule,
            evidence=evidence or {},
        )

    def _part(self, why: str, reason: str = "parted_by_rounding") -> None:
        self.parted_at = self._step if self.parted_at is None else self.parted_at
        self._doubt(reason, why, _FROM_ONE_CHECKPOINT.format(self._step))

    def _doubt(self, reason: str, message: str, remedy: str, step: int | None = None) -> None:
        step = self._step if step is None else step
        self.doubts.setdefault(reason, Doubt(reason, f"at step {step}, {message}", remedy, step, self._rank))
