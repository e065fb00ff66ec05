"""Each module's own error beside the error that has accumulated at its output."""

import math
from collections.abc import Iterable

import msgspec

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.combine.isolation import IsolatedRun, module_of
from msprobe_core.compare.pair.run import INPUTS
from msprobe_core.dump.names import parse_name
from msprobe_core.dump.records import Call, Leaf

_GAIN = 1.5  # a healthy layer seldom magnifies its input's error more


class Layer(msgspec.Struct):
    """The largest errors of a module's calls. One that is not known is None."""

    module: str
    own_error: float | None = 0.0
    """What the module's own code adds to its forward values. Its children's error is theirs."""
    accumulated_error: float | None = None
    own_gradient_error: float | None = None
    kind: str = ""
    """Its class."""
    basis: str = "estimated"
    """`isolated` if the module ran on the golden inputs, and `unpaired` if no call of it has a golden partner."""
    effect: float | None = None
    """The error that its own error alone gives the model's outputs."""

    def join(self, other: "Layer") -> None:
        for name in ("own_error", "accumulated_error", "own_gradient_error", "effect"):
            known = [error for error in (getattr(self, name), getattr(other, name)) if error is not None]
            setattr(self, name, max(known, default=None))


def ranked(layers: Iterable[Layer]) -> list[Layer]:
    """One for each module, the worst first."""
    by_module: dict[str, Layer] = {}
    for layer in layers:
        by_module.setdefault(layer.module, msgspec.structs.replace(layer)).join(layer)
    return sorted(by_module.values(), key=lambda layer: (layer.own_error is None, -(layer.own_error or 0.0)))


def isolated_layers(run: IsolatedRun) -> list[Layer]:
    layers = []
    for boundary in run.boundaries:
        if boundary.maker and not boundary.discrete:
            basis = "isolated" if boundary.isolated else "estimated"
            layer = Layer(module_of(boundary.maker), kind=parse_name(boundary.maker).op, basis=basis)
            if boundary.is_gradient:
                layer.own_gradient_error = boundary.error
            else:
                layer.own_error = boundary.error
                layer.accumulated_error = boundary.accumulated if boundary.kind == "output" else None
            layers.append(layer)
    return ranked(layers)


def estimated_layers(diagnosis: Diagnosis) -> list[Layer]:
    """From a plain run. Independent errors add in squares, so a module's own is what its inputs' errors leave over.

    A module that damps its inputs' error hides its own, which is then taken to be at least that of its weights.
    """

    target = diagnosis.pairing.target

    def errors(leaves: list[Leaf]) -> list[float]:
        values = (diagnosis.observation(leaf) for leaf in leaves if leaf.is_float)
        return [value.error for value in values if value is not None and not value.is_hidden]

    def estimate(call: Call) -> Layer | None:
        inputs = [leaf for leaf in call.tensors(*INPUTS) if call.kind != "api" or not target.is_weight(leaf)]
        weights = [leaf for leaf in call.tensors("parameters", *INPUTS) if leaf not in inputs and len(leaf.shape) > 1]
        inherited, own = max(errors(inputs), default=0.0), max(errors(weights), default=0.0)
        for child in target.children.get(call, ()):
            if child.kind == "module":
                own = max(own, _excess(errors(child.tensors(*INPUTS)), inherited))
                inherited = max([inherited, *errors(child.tensors("output"))])
        if not (outputs := errors(call.tensors("output"))):
            return None
        around = next(around for around in (call, *call.ancestors()) if around.kind == "module")
        return Layer(call.module, max(own, _excess(outputs, inherited)), max(outputs), kind=around.op)

    kind = "module" if target.dump.holds("modules") else "api"
    calls = (call for call in target.calls if call.kind == kind)
    inside = (
        call for call in calls if kind == "module" or any(ancestor.kind == "module" for ancestor in call.ancestors())
    )
    return ranked(filter(None, map(estimate, inside)))


def _excess(errors: list[float], inherited: float) -> float:
    return math.sqrt(max(max(errors, default=0.0) ** 2 - (_GAIN * inherited) ** 2, 0.0))
