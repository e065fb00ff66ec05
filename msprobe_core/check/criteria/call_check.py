"""Judge the recorded outputs and gradients of one call against its reference."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from msprobe_core.check.calls.arguments import TensorSlot, decode, result_entries
from msprobe_core.check.calls.cases import INNER_DROPOUT, Excuse, RecordedCall, Unjudgeable
from msprobe_core.check.calls.generated_inputs import inputs_for
from msprobe_core.check.calls.gradients import GradientPass, nearest, read_pass
from msprobe_core.check.criteria import randomness
from msprobe_core.check.criteria.noise_floor import Pick, Reference
from msprobe_core.check.criteria.tensor_check import TensorComparison
from msprobe_core.check.criteria.verdicts import CallVerdict, CheckFinding
from msprobe_core.check.output.reproduce import save_evidence
from msprobe_core.check.reference.lookup import References
from msprobe_core.check.reference.operators import Function, Operators, OperatorTrial, Results
from msprobe_core.dump.records import Tensor
from msprobe_core.numerics.dtypes import Array
from msprobe_core.ops.names import kernel_name
from msprobe_core.ops.traits import Trait, traits_of
from msprobe_core.ops.valid_rows import count_valid_rows


def judge(case: RecordedCall, references: References, standard: str, evidence: Path) -> CallVerdict:
    """`standard` is `rounding`, `operator` or a standard's name. A failure's tensors are saved in `evidence`."""
    func, arguments = references.find(case), decode(case)
    if randomness.has_inner_dropout(case.op, arguments):
        raise Unjudgeable(INNER_DROPOUT)
    inputs = inputs_for(case, arguments)
    results = enumerate(result_entries(case))
    outputs = {index: case.load(entry) for index, (_, entry) in results if isinstance(entry, Tensor)}
    if kernel_name(case.op) == "topk" and not arguments.get(4, "sorted", default=True):
        if 1 not in outputs:
            raise Unjudgeable("the order of its results is not defined")
        positions = references.operators.tensor(outputs[1], "int64")
        func = partial(_topk_in_order, func, positions, arguments.get(2, "dim", "axis", default=-1))
    trial = OperatorTrial(func, arguments, inputs)
    check = _CallCheck(case, references.operators, standard, evidence, trial, outputs)
    for record in case.backward:
        try:
            check.judge_pass(read_pass(case, record, arguments))
        except Exception as error:  # if the outputs are the trouble, they raise again below
            check.findings.append(CheckFinding("backward", 0, "SKIP", f"backward not judged: {reason_of(error)}"))
    if not check.has_outputs:
        check.judge_pass(GradientPass({}, [], []))
    if not any(finding.phase == "forward" for finding in check.findings):
        raise Unjudgeable("its reference defines none of the recorded results")
    if case.script_for:
        save_evidence(evidence, trial.inputs, check.incoming, **check.expected)
    return CallVerdict.of(check.findings)


def _topk_in_order(topk: Function, positions: Any, axis: int | None, given: Any, *args: Any, **kwargs: Any) -> Any:
    """An unsorted `topk` may give any order. This one takes the recorded `positions`, if they are a right answer."""
    axis = -1 if axis is None else axis
    values, indices = topk(given, *args, **kwargs)
    if positions.shape == indices.shape and ((positions >= 0) & (positions < given.shape[axis])).all():
        chosen, are_distinct = given.gather(axis, positions), positions.sort(axis).values.diff(dim=axis).all()
        if are_distinct and chosen.sort(axis).values.equal(values.sort(axis).values):
            return chosen, positions
    return values, indices


def reason_of(error: Exception) -> str:
    if isinstance(error, Unjudgeable):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"it cannot be run again ({type(error).__name__}: {first_line[:200]})"


@dataclass
class _CallCheck:
    case: RecordedCall
    operators: Operators
    standard: str
    evidence: Path
    trial: OperatorTrial
    outputs: dict[int, Array]
    findings: list[CheckFinding] = field(default_factory=list)
    has_outputs: bool = False
    """Whether the outputs have been judged."""
    incoming: dict[int, Array] = field(default_factory=dict)
    expected: dict[str, Array] = field(default_factory=dict)
    """The references that a script for all results needs."""
    _tied: bool = False

    def judge_pass(self, gradients: GradientPass) -> None:
        """Judge one backward pass, and with the first the outputs: one run of the reference gives both."""
        reference = self._reference(gradients)
        if not self.has_outputs:
            for index in self.outputs:
                self._judge_output(reference, index)
            self.has_outputs = True
        if gradients.produced and (reference.is_random or self._tied):
            raise Unjudgeable(Excuse.TIE.value if self._tied else "it is random")
        for index, slot, entry in gradients.produced:
            self._judge_gradient(reference, index, slot, self.case.load(entry))

    def _reference(self, gradients: GradientPass) -> Reference:
        case = self.case
        self.incoming = {index: case.load(entry) for index, entry in gradients.incoming.items()}
        trial = self.trial.with_gradients(gradients.wanted, self.incoming)
        if (rate := randomness.dropout_rate(case.op, trial.arguments)) is not None:
            gradient = case.load(gradients.produced[0][2]) if gradients.produced else None
            factors = self.operators.tensor(randomness.dropout_factors(rate, self.outputs[0], gradient), "float64")
            trial = replace(trial, func=lambda given, *_, **__: (given * factors).to(given.dtype))
        return Reference(self.operators, trial, case, [array.dtype.name for array in self.outputs.values()])

    def _judge_output(self, reference: Reference, index: int) -> None:
        def pick(results: Results) -> Array | None:
            return results.outputs[index] if index < len(results.outputs) else None

        op, tested, expected = self.case.op, self.outputs[index], pick(reference.results)
        if expected is None:
            return
        if reference.is_random and Trait.SAMPLING not in traits_of(kernel_name(op)):
            raise Unjudgeable("it draws random numbers, which are not recorded")
        if tested.shape != expected.shape and op == "__getitem__":
            raise Unjudgeable("its index was not recorded in full")
        if (rows := count_valid_rows(op, self._keyword)) is not None and tested.shape == expected.shape != ():
            tested = np.concatenate([tested[:rows], expected[rows:].astype(tested.dtype)])
        if not reference.is_random:
            tested = self._without_unwritten(tested, expected, pick)
        label = "the output" if len(self.outputs) == 1 else f"output {index}"
        self._judge(CheckFinding("forward", index, "pass"), label, reference, pick, tested)

    def _without_unwritten(self, tested: Array, expected: Array, pick: Pick) -> Array:
        """`tested`, with the expected values where a result shows an input that was uninitialised memory."""
        trial = self.trial
        unset = [path for path, entry in trial.arguments.entries.items() if entry.uninitialised]
        if not unset or tested.shape != expected.shape:
            return tested

        def result_with(value: int) -> Array | None:
            filled = {path: np.full_like(trial.inputs[path], value) for path in unset}
            return pick(replace(trial, inputs=trial.inputs | filled).run(self.operators))

        return np.where(result_with(0) == result_with(1), tested, expected.astype(tested.dtype))

    def _keyword(self, name: str) -> Any:
        value = self.trial.arguments.kwargs.get(name)
        return self.trial.inputs[value.path] if isinstance(value, TensorSlot) else value

    def _judge_gradient(self, reference: Reference, index: int, slot: str | None, tested: Array) -> None:
        expected = reference.results.gradients
        if slot is None:
            slot, tested = nearest(tested, expected) or ("", tested)
        if slot not in expected or expected[slot].shape != tested.shape:
            self.findings.append(
                CheckFinding("backward", index, "SKIP", "a gradient has no counterpart in the reference")
            )
            return
        finding, label = CheckFinding("backward", index, "pass", gradient_of=slot), _gradient_label(self.case, slot)
        self._judge(finding, label, reference, lambda results: results.gradients.get(slot), tested)

    def _judge(self, finding: CheckFinding, label: str, reference: Reference, pick: Pick, tested: Array) -> None:
        op, trial, expected = self.case.op, self.trial, pick(reference.results)
        assert expected is not None
        tested = trial.with_defined_rows(tested, expected)
        finding.dtype, finding.reference_dtype = tested.dtype.name, expected.dtype.name
        finding.shape, finding.overflows = list(tested.shape), not np.isfinite(tested).all()
        comparison = TensorComparison(op, trial, reference, pick, tested, expected)
        problem = comparison.objection(finding, self.standard)
        self._tied |= comparison.tied
        if self.case.script_for == finding.phase:
            finding.excess, self.expected[f"expected.{finding.index}"] = comparison.allowance(finding), expected
        if rate := randomness.dropout_rate(op, trial.arguments):
            finding.excess = None  # another run drops other elements
            if finding.phase == "forward" and tested.size and not problem:
                problem = randomness.dropout_objection(op, rate, trial.inputs[trial.arguments.args[0].path], tested)
        if problem:
            finding.status, finding.message = "error", f"{label} {problem}"
            if not any(earlier.status == "error" for earlier in self.findings):
                save_evidence(self.evidence, trial.inputs, self.incoming, expected=expected, recorded=tested)
        self.findings.append(finding)


def _gradient_label(case: RecordedCall, slot: str) -> str:
    section, _, key = slot.partition(".")
    position, dot, rest = key.partition(".")
    names = case.forward.arg_names
    if section == "node":
        return "an inner gradient"
    if section == "input" and int(position) >= len(names):
        return f"the gradient of argument {key}"
    return f"the gradient of `{names[int(position)] + dot + rest if section == 'input' else key}`"
