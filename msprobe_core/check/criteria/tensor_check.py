"""Compare one output or gradient with its reference, and say what is wrong with it."""

from dataclasses import dataclass

import numpy as np

from msprobe_core.check.calls.arguments import TensorSlot
from msprobe_core.check.criteria import randomness
from msprobe_core.check.criteria.common_factor import common_factor, rough_excess
from msprobe_core.check.criteria.metrics import measure
from msprobe_core.check.criteria.noise_floor import Pick, Reference
from msprobe_core.check.criteria.standards import STANDARDS, MeasuredTensor, objection, standard_for
from msprobe_core.check.criteria.tolerance import Excess, describe_place, differences, worst_excess
from msprobe_core.check.criteria.verdicts import CheckFinding
from msprobe_core.check.reference.operators import OperatorTrial
from msprobe_core.numerics.dtypes import Array, is_float
from msprobe_core.ops.names import is_gradient, kernel_name

# By op that returns positions in its first argument: where its `dim` is given, and the default (None flattens).
_SELECTORS = {
    **dict.fromkeys(("sort", "argsort", "mode", "median", "nanmedian", "cummax", "cummin"), (1, -1)),
    **dict.fromkeys(("max", "min", "argmax", "argmin"), (1, None)),
    **dict.fromkeys(("topk", "kthvalue"), (2, -1)),
    "npumoegatingtopksoftmax": (99, -1),
}


@dataclass
class TensorComparison:
    op: str
    trial: OperatorTrial
    reference: Reference
    pick: Pick
    """Takes this result out of those of any run."""
    tested: Array
    expected: Array
    tied: bool = False
    """Set if the kernel chose otherwise than the reference among equal values, so that their gradients differ."""

    def objection(self, finding: CheckFinding, standard: str) -> str:
        """What is wrong, or nothing. The measurements and the worst elements go into `finding`."""
        tested, expected = self.tested, self.expected
        if tested.shape != expected.shape or is_float(tested.dtype.name) != is_float(expected.dtype.name):
            finding.excess = Excess(np.inf, 0, expected.size)
            return f"is {tested.dtype}{list(tested.shape)}, and the reference {expected.dtype}{list(expected.shape)}"
        if not tested.size:
            return ""
        if self.reference.is_random:
            return randomness.sample_objection(tested, expected)
        applied = standard_for(self.op, finding.dtype, standard)
        if tested.dtype.kind != "c":
            finding.metrics = measure(tested, expected, applied)
        if not is_float(finding.dtype):
            return self._inequality(finding)
        of_gradient = finding.phase == "backward" or is_gradient(self.op)
        finding.excess = self._excess(of_gradient)
        if standard == "rounding" or not finding.metrics:
            if finding.excess:
                return _describe(finding.excess, tested.shape)
            return self._factor_objection(finding, of_gradient)
        trusted = measure(self._native().astype(tested.dtype), expected, applied)
        return objection(
            applied, STANDARDS[applied].apply(MeasuredTensor(self.op, finding.dtype, finding.metrics, trusted))
        )

    def allowance(self, finding: CheckFinding) -> Excess | None:
        """The error that the whole tensor may have on any device. None if another run would draw other numbers."""
        if self.reference.is_random or self.tested.shape != self.expected.shape:
            return None
        if not (is_float(finding.dtype) and self.tested.size):
            return Excess(0.0, 0, self.tested.size)
        *_, noise = self.reference.noises(self.pick, self.tested, finding.phase == "backward" or is_gradient(self.op))
        return worst_excess(self.tested, self.expected, noise, as_whole=True)

    def _native(self) -> Array:
        """The result of the CPU's kernel in the recorded dtypes, or failing that the reference."""
        native = None if self.reference.native is None else self.pick(self.reference.native)
        return native if native is not None and native.shape == self.expected.shape else self.expected

    def _excess(self, of_gradient: bool) -> Excess | None:
        tested = self.tested
        if not np.isfinite(tested).all():
            # Where the CPU's kernel overflows as well, the dtype is too narrow, and the kernel is not to blame.
            shared = ~np.isfinite(tested) & ~np.isfinite(self._native()) & np.isfinite(self.expected)
            with np.errstate(over="ignore"):
                tested = np.where(shared, self.expected.astype(tested.dtype), tested)
        excess = None
        for noise in self.reference.noises(self.pick, tested, of_gradient):
            if (excess := worst_excess(tested, self.expected, noise)).score <= 1:
                return None
        return excess

    def _factor_objection(self, finding: CheckFinding, of_gradient: bool) -> str:
        tested, expected, reference = self.tested, self.expected, self.reference
        shared = reference.shared_rounding(finding.dtype)
        if tested.dtype.kind == "c" or abs(rough_excess(tested, expected)) <= shared:
            return ""
        *_, noise = reference.noises(self.pick, tested, of_gradient)
        factor = common_factor(tested, expected, noise, shared, reference.correct_results(self.pick))
        if not (score := abs(factor.excess) / factor.limit) > 1:
            return ""
        whole = worst_excess(tested, expected, noise, as_whole=True)
        finding.excess = whole._replace(score=score, limit=whole.error / score)
        amount = f"{100 * abs(factor.excess):.3g}% too {'large' if factor.excess > 0 else 'small'}"
        return f"is {amount} throughout, {score:.1f} times what rounding explains"

    def _inequality(self, finding: CheckFinding) -> str:
        tested, expected = self.tested, self.expected
        wrong = np.asarray(tested != expected)
        self.tied = bool(wrong.any()) and self._points_at_equal_values()
        if self.tied or not wrong.any():
            return ""
        wrong = wrong & (tested != self._native())  # `x > 0.1` depends on the dtype in which 0.1 is held
        if "quant" in self.op:
            wrong = wrong & (differences(tested, expected) > 1)
        if not wrong.any():
            return ""
        first = int(wrong.argmax())
        finding.excess = Excess(np.inf, first, first + 1)
        place = describe_place(finding.excess, tested.shape)
        return f"has {np.count_nonzero(wrong)} of {wrong.size} elements wrong, first {place}"

    def _points_at_equal_values(self) -> bool:
        arguments, name = self.trial.arguments, kernel_name(self.op)
        if name not in _SELECTORS or not isinstance(arguments.get(0), TensorSlot) or arguments.kwargs.get("stable"):
            return False
        position, default = _SELECTORS[name]
        given, axis = self.trial.inputs[arguments.args[0].path], arguments.get(position, "dim", "axis", default=default)
        choices = [self.tested, self.expected]
        if axis is None:
            given, axis, choices = given.reshape(-1), 0, [at.reshape(-1) for at in choices]
        try:
            ours, theirs = (at if at.ndim == given.ndim else np.expand_dims(at, axis) for at in choices)
            repeats = not name.startswith("cum") and (np.diff(np.sort(ours, axis), axis=axis) == 0).any()
            return not repeats and np.array_equal(
                np.take_along_axis(given, ours, axis), np.take_along_axis(given, theirs, axis)
            )
        except (IndexError, ValueError, TypeError):
            return False


def _describe(excess: Excess, shape: tuple[int, ...]) -> str:
    place = describe_place(excess, shape)
    if excess.error == np.inf:
        return f"and the reference disagree on NaN or Inf {place}"
    amount = f"{100 * excess.error / excess.size:.3g}%" if excess.size else f"{excess.error:.3g}"
    return f"is off by {amount} {place}, {excess.score:,.{int(excess.score < 10)}f} times what rounding explains"
