"""Judge the recorded outputs and gradients of one call against its reference."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from msprobe_core.check import randomness
from msprobe_core.check.arguments import Arguments, Slot, decode, result_entries
from msprobe_core.check.cases import Case, Unjudgeable, is_tensor
from msprobe_core.check.families import Family, is_gradient, plain_name
from msprobe_core.check.generation import inputs_for
from msprobe_core.check.gradients import Pass, nearest, read_pass
from msprobe_core.check.metrics import measure
from msprobe_core.check.noise import Pick, Reference
from msprobe_core.check.operators import Results, Trial
from msprobe_core.check.references import References
from msprobe_core.check.reproduce import save_evidence
from msprobe_core.check.standards import STANDARDS, Measured, objection, standard_for
from msprobe_core.check.tolerance import Excess, describe_place, differences, worst_excess
from msprobe_core.check.verdicts import Finding, Verdict
from msprobe_core.numerics.dtypes import Array, is_float

# By op that returns positions in its first argument: where its `dim` is given, and the default (None flattens).
_SELECTORS = {
    **dict.fromkeys(("sort", "argsort", "mode", "median", "nanmedian", "cummax", "cummin"), (1, -1)),
    **dict.fromkeys(("max", "min", "argmax", "argmin"), (1, None)),
    **dict.fromkeys(("topk", "kthvalue"), (2, -1)),
    "npu_moe_gating_top_k_softmax": (99, -1),
}


def judge(case: Case, references: References, standard: str, evidence: Path) -> Verdict:
    """`standard` is `rounding`, `operator` or a standard's name. A failure's tensors are saved in `evidence`."""
    func, arguments = references.find(case), decode(case)
    if randomness.has_inner_dropout(case.op, arguments):
        raise Unjudgeable("it has dropout inside, whose mask is not recorded: --replay checks it without dropout")
    if plain_name(case.op) == "topk" and not arguments.get(4, "sorted", default=True):
        raise Unjudgeable("the order of its results is not defined")
    trial = Trial(func, arguments, inputs_for(case, arguments))
    outputs = {index: case.load(entry) for index, (_, entry) in enumerate(result_entries(case)) if is_tensor(entry)}
    hearing = _Hearing(case, references, standard, evidence, trial, outputs)
    for body in case.backward or [None]:
        hearing.hear(body)
    if not any(finding.phase == "forward" for finding in hearing.findings):
        raise Unjudgeable("its reference defines none of the recorded results")
    return Verdict.of(hearing.findings)


@dataclass
class _Hearing:
    case: Case
    references: References
    standard: str
    evidence: Path
    trial: Trial
    outputs: dict[int, Array]
    findings: list[Finding] = field(default_factory=list)
    incoming: dict[int, Array] = field(default_factory=dict)
    tied: bool = False
    """Whether the kernel chose otherwise than the reference among equal values, so that their gradients differ."""

    def hear(self, body: dict[str, Any] | None) -> None:
        """Judge one backward pass, and with the first the outputs."""
        try:
            gradients = None if body is None else read_pass(self.case, body, self.trial.arguments)
            reference = self._reference(gradients)
        except Exception as error:
            if body is None:
                raise
            self.hear(None)
            self._skip_backward(reason_of(error))
            return
        if not any(finding.phase == "forward" for finding in self.findings):
            for index in self.outputs:
                self._judge_output(reference, index)
        if gradients is None:
            return
        if reference.is_random or self.tied:
            self._skip_backward("it chose among equal values" if self.tied else "it is random")
            return
        for index, slot, entry in gradients.produced:
            self._judge_gradient(reference, index, slot, self.case.load(entry))

    def _reference(self, gradients: Pass | None) -> Reference:
        case, trial = self.case, self.trial
        incoming = {index: case.load(entry) for index, entry in gradients.incoming.items()} if gradients else {}
        trial.wanted = gradients.wanted if gradients else []
        trial.incoming = lambda index, shape, _: incoming[index].reshape(shape) if index in incoming else None
        self.incoming = incoming
        rate = randomness.dropout_rate(case.op, trial.arguments)
        if rate is not None and self._given().shape == self.outputs[0].shape:
            produced = [case.load(entry) for _, _, entry in gradients.produced] if gradients else []
            factors = randomness.dropout_factors(rate, self.outputs[0], produced[0] if produced else None)
            operators = self.references.operators
            trial = Trial(
                _scaling(operators.tensor(factors, "float64")),
                trial.arguments,
                trial.inputs,
                trial.wanted,
                trial.incoming,
            )
        dtypes = [array.dtype.name for array in self.outputs.values()]
        return Reference(self.references.operators, trial, case, dtypes)

    def _given(self) -> Array:
        return self.trial.inputs[self.trial.arguments.args[0].path]

    def _skip_backward(self, reason: str) -> None:
        self.findings.append(Finding("backward", 0, "SKIP", f"backward not judged: {reason}"))

    def _judge_output(self, reference: Reference, index: int) -> None:
        def pick(results: Results) -> Array | None:
            return results.outputs[index] if index < len(results.outputs) else None

        tested, expected = self.outputs[index], pick(reference.results)
        if expected is None:
            return
        label = "the output" if len(self.outputs) == 1 else f"output {index}"
        if reference.is_random and plain_name(self.case.op) not in Family.SAMPLERS:
            raise Unjudgeable("it draws random numbers, which are not recorded")
        if tested.shape != expected.shape and self.case.op == "__getitem__":
            raise Unjudgeable("its index was not recorded in full")
        finding = self._judge(reference, pick, tested, "forward", index, label)
        rate = randomness.dropout_rate(self.case.op, self.trial.arguments)
        if rate and tested.size and finding.status == "pass":
            _object(finding, label, randomness.dropout_objection(self.case.op, rate, self._given(), tested))

    def _judge_gradient(self, reference: Reference, index: int, slot: str | None, tested: Array) -> None:
        expected = reference.results.gradients
        if slot is None:
            slot, tested = nearest(tested, expected) or ("", tested)
        if slot not in expected or expected[slot].shape != tested.shape:
            self.findings.append(Finding("backward", index, "SKIP", "a gradient has no counterpart in the reference"))
            return
        label = f"the gradient of {_argument_name(self.case, slot)}"
        self._judge(reference, lambda results: results.gradients.get(slot), tested, "backward", index, label, slot)

    def _judge(
        self,
        reference: Reference,
        pick: Pick,
        tested: Array,
        phase: Literal["forward", "backward"],
        index: int,
        label: str,
        slot: str = "",
    ) -> Finding:
        expected = pick(reference.results)
        assert expected is not None
        finding = Finding(phase, index, "pass", "", tested.dtype.name, expected.dtype.name, list(tested.shape))
        finding.gradient_of, finding.overflows = slot, not np.isfinite(tested).all()
        first_failure = not any(earlier.status == "error" for earlier in self.findings)
        self.findings.append(finding)
        if tested.shape != expected.shape or is_float(tested.dtype.name) != is_float(expected.dtype.name):
            finding.excess = Excess(np.inf, 0, expected.size)
            problem = f"is {tested.dtype}{list(tested.shape)}, and the reference {expected.dtype}{list(expected.shape)}"
        elif not tested.size:
            return finding
        elif reference.is_random:
            problem = randomness.sample_objection(tested, expected)
        else:
            problem = self._compare(finding, reference, pick, tested, expected)
        _object(finding, label, problem)
        if problem and first_failure:
            save_evidence(self.evidence, self.trial.inputs, self.incoming, expected=expected, recorded=tested)
        return finding

    def _compare(self, finding: Finding, reference: Reference, pick: Pick, tested: Array, expected: Array) -> str:
        standard = standard_for(self.case.op, finding.dtype, self.standard)
        if tested.dtype.kind != "c":
            finding.metrics = measure(tested, expected, standard)
        if not is_float(finding.dtype):
            return self._compare_exactly(finding, reference, pick, tested, expected)
        for noise in reference.noises(pick, tested, finding.phase == "backward" or is_gradient(self.case.op)):
            if noise.variance is not None and (native := reference.native and pick(reference.native)) is not None:
                tested = _without_shared_overflow(tested, native, expected)
            finding.excess = worst_excess(tested, expected, noise)
            if finding.excess.score <= 1:
                break
        assert finding.excess is not None
        if self.standard == "rounding" or not finding.metrics:
            return _describe(finding.excess, tested.shape) if finding.excess.score > 1 else ""
        native = reference.native and pick(reference.native)
        trusted = measure((expected if native is None else native).astype(tested.dtype), expected, standard)
        return objection(
            standard, STANDARDS[standard].apply(Measured(self.case.op, finding.dtype, finding.metrics, trusted))
        )

    def _compare_exactly(
        self, finding: Finding, reference: Reference, pick: Pick, tested: Array, expected: Array
    ) -> str:
        wrong = np.asarray(tested != expected)
        if wrong.any() and _chose_equal_values(self.case.op, self.trial, tested, expected):
            self.tied = True
            return ""
        if wrong.any() and (native := reference.native and pick(reference.native)) is not None:
            wrong = wrong & (tested != native)  # `x > 0.1` depends on the dtype in which 0.1 is held
        if wrong.any() and "quant" in self.case.op:
            wrong = wrong & (differences(tested, expected) > 1)
        if not wrong.any():
            return ""
        first = int(wrong.argmax())
        finding.excess = Excess(np.inf, first, first + 1, float(differences(tested, expected).flat[first]))
        place = describe_place(finding.excess, tested.shape)
        return f"has {np.count_nonzero(wrong)} of {wrong.size} elements wrong, first {place}"


def reason_of(error: Exception) -> str:
    if isinstance(error, Unjudgeable):
        return str(error)
    return f"it cannot be run again ({type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]})"


def _object(finding: Finding, label: str, problem: str) -> None:
    if problem:
        finding.status, finding.message = "error", f"{label} {problem}"


def _scaling(factors: Any) -> Callable[..., Any]:
    return lambda tensor, *args, **kwargs: (tensor * factors).to(tensor.dtype)


def _describe(excess: Excess, shape: tuple[int, ...]) -> str:
    place = describe_place(excess, shape)
    if excess.error == np.inf:
        return f"and the reference disagree on NaN or Inf {place}"
    amount = f"{100 * excess.error / excess.size:.3g}%" if excess.size else f"{excess.error:.3g}"
    return f"is off by {amount} {place}, {excess.score:,.{int(excess.score < 10)}f} times what rounding explains"


def _without_shared_overflow(tested: Array, native: Array, expected: Array) -> Array:
    """Where the CPU's kernel overflows as well, the dtype is too narrow, and the kernel is not to blame."""
    if native.shape != tested.shape or not (shared := ~np.isfinite(tested) & ~np.isfinite(native)).any():
        return tested
    with np.errstate(all="ignore"):
        return np.where(shared & np.isfinite(expected), expected.astype(tested.dtype), tested)


def _chose_equal_values(op: str, trial: Trial, tested: Array, expected: Array) -> bool:
    """Whether two tensors of positions point at equal values, each position as often."""
    arguments: Arguments = trial.arguments
    if plain_name(op) not in _SELECTORS or not isinstance(arguments.get(0), Slot) or arguments.kwargs.get("stable"):
        return False
    position, default = _SELECTORS[plain_name(op)]
    given, axis = trial.inputs[arguments.args[0].path], arguments.get(position, "dim", "axis", default=default)
    if axis is None:
        given, axis, tested, expected = given.reshape(-1), 0, tested.reshape(-1), expected.reshape(-1)
    try:
        ours, theirs = (at if at.ndim == given.ndim else np.expand_dims(at, axis) for at in (tested, expected))
        repeats = not op.startswith("cum") and (np.diff(np.sort(ours, axis), axis=axis) == 0).any()
        return not repeats and np.array_equal(*(np.take_along_axis(given, at, axis) for at in (ours, theirs)))
    except (IndexError, ValueError, TypeError):
        return False


def _argument_name(case: Case, slot: str) -> str:
    section, _, key = slot.partition(".")
    position, dot, rest = key.partition(".")
    names = case.forward.get("arg_names") or []
    if section == "input":
        return f"`{names[int(position)]}{dot}{rest}`" if int(position) < len(names) else f"argument {key}"
    return f"`{key}`" if section == "kwargs" else "an inner value"
