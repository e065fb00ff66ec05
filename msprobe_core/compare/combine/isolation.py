"""Judge an isolated run: each module's own error against its own bound, and which causes that confirms."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator

from msprobe_core.account import Doubt
from msprobe_core.compare.blame.proof import computes
from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.measure.patterns import constant_factor
from msprobe_core.compare.pair.run import INPUTS, Side, value_of
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict.operation import rms
from msprobe_core.compare.predict.precision import Rounding
from msprobe_core.compare.rules.code.lines import one_sided_lines
from msprobe_core.compare.verdict import Cause
from msprobe_core.dump.isolation import ISOLATION, Boundary, read_isolation
from msprobe_core.dump.names import other_direction, parse_name
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.ops.traits import Trait

# `python -m benchmarks.experiments distortions` measures how much of its bound a healthy module uses.
_ATTENTION_GAIN = 2.0  # a softmax's gradient subtracts sums that the module rounds and the floor does not
_TRAINED_GAIN = 10.0  # on the error of weights that have drifted in earlier steps
_HEALED = 3.0  # how much smaller an error must be without isolation, to show that two differences cancel
REARRANGED = 0.15  # a value that is this far off, and harmless, is another quantity and not a wrong one
_OF_PRECISION = ("rounded_angles", "cast")  # rules whose finding is harmless if it is measured to be

_UNMEASURED_RUN = Doubt(
    "not_isolated",
    f"the target was isolated, but its {ISOLATION} is missing or empty",
    "copy the whole dump, and check that the golden dump is of the same model and inputs",
)


class IsolatedRun:
    """A maker is the module call whose own code lies between two boundaries."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self._diagnosis, self._target = diagnosis, diagnosis.pairing.target
        isolation = read_isolation(diagnosis.target.folder)
        self.doubts = [] if isolation and isolation.boundaries else [_UNMEASURED_RUN]
        self.notes = list(dict.fromkeys(isolation.notes)) if isolation else []
        self.boundaries = isolation.boundaries if isolation else []
        self.differs = any(boundary.error for boundary in self.boundaries)
        self.has_floors = any(boundary.floor is not None for boundary in self.boundaries)
        self._rounding = Rounding.of(self._target, diagnosis.pairing.golden)
        self._calls = {call.name: call for call in diagnosis.target.calls}
        self._golden_calls = {call.name: call for call in diagnosis.golden.calls}
        self._paired = {boundary.record for boundary in self.boundaries if boundary.kind == "output"}
        self._modules = set(map(module_of, self._paired))
        self._scale = max(
            (boundary.rms[1] for boundary in self.boundaries if not (boundary.is_gradient or boundary.discrete)),
            default=0.0,
        )
        self._gradient_scale = max(
            (boundary.rms[1] for boundary in self.boundaries if boundary.is_gradient), default=0.0
        )
        self._traits: dict[str, Trait] = {}
        self._noise: dict[str, float] = {}
        self._replaced = {boundary.row for boundary in self.boundaries}
        self._softmaxes = {maker: self._softmax(maker) for maker in {boundary.maker for boundary in self.boundaries}}
        beyond = [
            boundary for boundary in self.boundaries if boundary.isolated and boundary.error > self._bound(boundary)
        ]
        self._cancelling = _cancelling(beyond)
        if self._cancelling:
            names = ", ".join(sorted(name or "the model" for name in self._cancelling)[:4])
            self.notes.append(f"{names} divide their work differently from the golden modules, with the same result")
        beyond = [boundary for boundary in beyond if module_of(boundary.maker) not in self._cancelling]
        wrong = {
            self._calls[boundary.maker]
            for boundary in beyond
            if not boundary.is_gradient and boundary.maker in self._calls
        }
        spoilt = {outer.name for call in wrong if leaks_gradient(call, self.boundaries) for outer in call.ancestors()}
        beyond = [boundary for boundary in beyond if not (boundary.is_gradient and boundary.maker in spoilt)]
        blamed = {module_of(boundary.maker) for boundary in beyond if boundary.kind != "weight gradient"}
        self._faults: dict[str, Boundary] = {}
        """The first boundary beyond its bound of each module that has one."""
        for boundary in beyond:
            if blamed.isdisjoint(boundary.sharers):  # a tied weight's gradient has the errors of all its users
                self._faults.setdefault(module_of(boundary.maker), boundary)

    def confirm(self, found: list[Cause], certain: list[Cause]) -> list[Cause]:
        """The causes that the comparison `found`, and those that only the boundaries show; confirmed ones first.

        A module that is wrong on the golden inputs is named by the comparison if that can, since it knows the op and
        the reason. The `certain` ones rest on more than the size of an error.
        """
        by_module: dict[str, list[Cause]] = defaultdict(list)
        for cause in found:
            by_module[innermost(cause.module, self._modules)].append(cause)
        causes = []
        for module, fault in self._faults.items():
            phases = ("forward", "backward") if fault.is_gradient else ("forward",)
            own = [cause for cause in by_module.pop(module, ()) if cause.phase in phases] or [self._cause(fault)]
            for cause in own:
                cause.confirmed = bool(fault.maker) or fault.is_gradient
            causes += own
        for module, others in by_module.items():
            if module not in self._cancelling:
                causes += [cause for cause in others if self._stands(cause, module, cause in certain)]
        return sorted(causes, key=self._order)

    def _stands(self, cause: Cause, module: str, is_certain: bool) -> bool:
        """For a cause in a module whose boundaries are within their bounds. Marks it if it is confirmed even so."""
        made = [boundary for boundary in self.boundaries if module_of(boundary.maker) == module]
        is_beyond = cause.output_error > self._rounding.bound(0.0) and cause.phase != "optimizer"
        if cause.rule in _OF_PRECISION and self.has_floors and not is_beyond:
            self.notes.append(f"in {cause.module or 'the model'}, with no effect on these inputs: {cause.message}")
            return False
        alike = [
            boundary for boundary in made if boundary.is_gradient == (cause.phase == "backward") and boundary.isolated
        ]
        bounds = [self._capped(boundary, self._rounding.bound(boundary.floor or 0.0)) for boundary in alike]
        if self.has_floors and bounds and not is_certain and cause.output_error <= max(bounds):
            return False
        # The comparison sees inside the module, where a fault shows before a residual sum has diluted it.
        cause.confirmed = is_beyond and bool(made) and all(boundary.isolated for boundary in made)
        return True

    def progress(self, cause: Cause) -> float:
        call = self._calls.get(cause.record)
        return call.index / len(self._calls) if call else 1.0

    def _order(self, cause: Cause) -> tuple[bool, float]:
        """Other input data is no module's fault, and comes first all the same."""
        if cause.rule == "input_data":
            return False, 0.0
        return not cause.confirmed, self.progress(cause)

    def _bound(self, boundary: Boundary) -> float:
        """Infinite for what only the comparison of the dumps can judge."""
        if boundary.discrete:  # an index may be one of a tie, and so may a token that an earlier pass chose
            is_chosen = boundary.kind == "output" or (
                parse_name(boundary.record).number > 0 and self._rounding.is_coarse
            )
            return math.inf if is_chosen else 0.0
        if self._diagnosis.exact:
            return 0.0
        noise = self._quantisation_noise(boundary.maker)
        leaf = _leaf(self._calls.get(boundary.record), boundary.row) if noise and boundary.kind == "output" else None
        if leaf is not None and (value := self._diagnosis.observation(leaf)) is not None and not value.is_hidden:
            return math.inf
        traits = self._jumps(boundary.maker)
        if self._rounding.is_coarse and traits & (Trait.CHOOSING | Trait.STEPPED):
            return math.inf
        has_jumps = boundary.is_gradient and (boundary.floor is None or Trait.NONSMOOTH in traits)
        has_softmax, scores = self._softmaxes[boundary.maker]
        floor = boundary.floor and boundary.floor * (_ATTENTION_GAIN if has_softmax and boundary.is_gradient else 1.0)
        bound = self._rounding.bound(floor, has_jumps) + _TRAINED_GAIN * self._weight_drift(boundary.maker)
        bound += self._rounding.roundoff * max(0.0, scores - c.SIZES_PREDICT)
        if noise:
            return bound + c.GAIN * c.REGION_GAIN * noise
        if boundary.floor is None:  # the gradient of a weight may be zero but for rounding
            return math.inf if boundary.kind == "weight gradient" else bound
        return self._capped(boundary, bound)

    def _quantisation_noise(self, maker: str) -> float:
        """The most that a value in a maker's own code has, where no golden value has taken its place."""
        call, quantisation = self._calls.get(maker), self._diagnosis.quantisation
        if call is None or not quantisation:
            return 0.0
        if maker not in self._noise:
            calls = [call, *self._own_ops(call), *(child for child in call.children if child.kind == "module")]
            own = [leaf for inner in calls for leaf in inner.tensors("output")] + call.tensors(*INPUTS)
            replaced = {leaf for leaf in own if leaf.call is not call and leaf.row in self._replaced}
            self._noise[maker] = max((quantisation.noise_in(leaf, leaf in replaced) for leaf in own), default=0.0)
        return self._noise[maker]

    def _capped(self, boundary: Boundary, bound: float) -> float:
        """A bound from a measured floor, under its ceiling and with what a long sum adds.

        Where rounding alone changes a value by much, the floor would let any fault pass.
        """
        if boundary.is_gradient:
            ceiling = c.UNSEEN_JUMPS
            if boundary.kind != "weight gradient":
                # The dump misses gradient that flows through a tensor inside an object. The floor measures how much.
                ceiling += boundary.floor or 0.0
            is_negligible = max(boundary.rms) <= math.sqrt(self._rounding.roundoff) * self._gradient_scale
        else:
            ceiling = c.LARGEST_OUTPUT_ERROR
            is_negligible = self._rounding.is_negligible(boundary.rms, self._scale)
        # An error that the plain run lacks comes from isolation itself, as where a module keeps what it returns.
        if not is_negligible and (boundary.accumulated or 0.0) > ceiling:
            bound = min(bound, ceiling)
        return bound + self._rounding.summation(boundary.terms)

    def _softmax(self, maker: str) -> tuple[bool, float]:
        """Whether it has one among other ops, and the size of the scores, whose absolute error that makes relative.

        A fused attention keeps its scores in float32.
        """
        ops = list(self._own_ops(self._calls[maker])) if maker in self._calls else []
        scores = [rms(leaf) for op in ops[1:] if self._target.op(op) == "softmax" for leaf in op.tensors(*INPUTS)]
        is_fused = len(ops) > 1 and any(Trait.ATTENTION in self._target.traits(op) for op in ops)
        return is_fused or bool(scores), max(scores, default=0.0)

    def _weight_drift(self, maker: str) -> float:
        """The error of a module's weights after earlier steps, whose updates are judged on their own."""
        weights = self._calls[maker].tensors("parameters", "buffers") if maker in self._calls else []
        values = filter(None, map(self._diagnosis.observation, weights))
        return max((value.error for value in values if value.role == "state"), default=0.0)

    def _cause(self, fault: Boundary) -> Cause:
        call, golden = self._calls.get(fault.record), self._golden_calls.get(fault.golden_record)
        child = module_of(fault.record) or "the model"
        subject = {
            "output": "its output",
            "input": f"what it passes to {child}" if fault.maker else f"the input of {child}",
            "input gradient": "the gradient of its input",
            "output gradient": f"the gradient that {'it' if fault.maker else 'the loss'} passes back to {child}",
            "weight gradient": f"the gradient of its {fault.row.rpartition('.')[2]}",
        }[fault.kind]
        given = "gradients" if fault.is_gradient else "inputs"
        message = f"given the golden {given}, {subject} is off by {fault.error:.1e}"
        if fault.floor and not fault.is_gradient and fault.error <= self._rounding.bound(fault.floor):
            message += f", and it is too sensitive for this precision: rounding alone moves it by {fault.floor:.1e}"
        else:
            message += f", where rounding explains {self._bound(fault):.1e}"
        evidence = {"error": fault.error, "bound": self._bound(fault)}
        ours, theirs = _leaf(call, fault.row), _leaf(golden, fault.golden_row)
        if fault.kind == "output" and ours and theirs and (factor := constant_factor(ours, theirs, fault.error)):
            message, evidence["factor"] = f"{message}: it is {factor:.4g} times the golden one", factor
        if (
            not fault.is_gradient
            and call
            and golden
            and fault.maker
            and (lines := self._own_lines(fault, call, golden))
        ):
            message = f"{message}; {lines}"
        if fault.kind == "input" and not fault.maker:
            message = f"{subject} differs from the golden one, which took its place"
        names = fault.record, fault.golden_record
        record, golden_record = (other_direction(name, "backward") if fault.is_gradient else name for name in names)
        return Cause(
            phase="backward" if fault.is_gradient else "forward",
            module=module_of(fault.maker),
            record=record,
            golden_record=golden_record,
            source=call.source if call else "",
            golden_source=golden.source if golden else "",
            input_error=0.0,
            output_error=fault.error,
            method="tensors",
            row=fault.row,
            golden_row=fault.golden_row,
            message=message,
            rule="own_error" if fault.maker or fault.is_gradient else "input_data",
            evidence=evidence,
        )

    def _own_lines(self, fault: Boundary, call: Call, golden: Call) -> str:
        """The lines since the last boundary in which the runs have other ops."""
        pairing = self._diagnosis.pairing
        if fault.kind == "output" and not (call.children and golden.children):
            return ""  # the code of one was not seen
        ours = _ops_before(pairing.target, call, fault.kind, self._paired)
        theirs = _ops_before(
            pairing.golden, golden, fault.kind, {boundary.golden_record for boundary in self.boundaries}
        )
        names = set(map(pairing.target.op, ours)) & set(map(pairing.golden.op, theirs))
        ours = [op for op in ours if pairing.target.op(op) not in names]
        theirs = [op for op in theirs if pairing.golden.op(op) not in names]
        return one_sided_lines(ours, theirs) if ours or theirs else ""

    def _jumps(self, maker: str) -> Trait:
        """The ops in a maker's own code at which a rounding may have changed a value or a gradient wholly."""
        if maker not in self._traits:
            call = self._calls.get(maker)
            ops = [] if call is None else list(self._own_ops(call))
            hides_ops = call and call.children and not self._target.dump.holds("inner_ops")
            traits = Trait.NONSMOOTH if hides_ops else Trait.NONE
            if len(ops) == 1:  # a lone op gets the golden inputs themselves, so no rounding comes before its jump
                ops = []
            for op in ops:
                own = self._target.traits(op)
                traits |= own & Trait.NONSMOOTH
                if op in self._diagnosis.pairing.partner and any(leaf.is_float for leaf in op.tensors(*INPUTS)):
                    traits |= own & Trait.STEPPED
                if Trait.CHOOSING in own and any(map(self._may_be_another_choice, op.tensors("output"))):
                    traits |= Trait.CHOOSING
            self._traits[maker] = traits
        return self._traits[maker]

    def _may_be_another_choice(self, leaf: Leaf) -> bool:
        value = self._diagnosis.observation(leaf)
        is_used = not leaf.is_float and value_of(leaf) in self._target.first_use
        return is_used and (value is None or value.error > 0)

    def _own_ops(self, call: Call) -> Iterator[Call]:
        for child in call.children:
            if child.kind == "api":
                yield child
            if child.name not in self._paired:
                yield from self._own_ops(child)


def leaks_gradient(call: Call, boundaries: list[Boundary]) -> bool:
    """Whether a module passes back a gradient that no golden one replaces, as that of a bias which all layers share."""
    replaced = sum(boundary.record == call.name and boundary.kind == "input gradient" for boundary in boundaries)
    return any(len(record.tensors("output")) > replaced for record in call.backward)


def _ops_before(side: Side, call: Call, kind: str, isolated: set[str]) -> list[Call]:
    """The ops that compute something before a call's input or output, back to a module that was isolated."""
    around = call.parent if kind == "input" else call
    ops = []
    for earlier in reversed(side.calls[: side.calls.index(call)] if call in side.calls else []):
        if kind == "input" and call in earlier.ancestors():
            continue
        if earlier.name in isolated or around not in earlier.ancestors():
            break
        if earlier.kind == "api" and computes(side, earlier):
            ops.append(earlier)
    return ops[::-1]


def _leaf(call: Call | None, row: str) -> Leaf | None:
    return next((leaf for leaf in call.leaves if leaf.row == row), None) if call else None


def _cancelling(beyond: list[Boundary]) -> set[str]:
    """The modules between which a port has moved work, such as a scale from the keys to the queries.

    The later one is then wrong on the golden inputs, and right on the port's own.
    """
    modules: set[str] = set()
    for place, healed in enumerate(beyond):
        left = healed.accumulated
        if healed.is_gradient or left is None or healed.error < max(REARRANGED, _HEALED * left):
            continue
        around = {module_of(healed.maker).rpartition(".")[0]}
        moved = {
            module_of(earlier.maker)
            for earlier in beyond[:place]
            if earlier.error > REARRANGED and (earlier.accumulated or 0.0) > _HEALED * left
            if innermost(module_of(earlier.maker), around) in around
        }
        modules |= moved and {*moved, module_of(healed.maker)}
    return modules


def module_of(record: str) -> str:
    return parse_name(record).path if record else ""


def innermost(module: str, among: Container[str]) -> str:
    """The module itself or the nearest one around it that is among these; else the root."""
    while module and module not in among:
        module = module.rpartition(".")[0]
    return module
