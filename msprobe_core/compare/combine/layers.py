"""Each module's own error beside the error that has accumulated at its output."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.combine.isolation import IsolatedRun, module_of
from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.pair.run import INPUTS
from msprobe_core.compare.predict.constants import MARGIN
from msprobe_core.compare.predict.operation import rms
from msprobe_core.compare.predict.reach import reach_of_values
from msprobe_core.dump.names import parse_name
from msprobe_core.dump.records import Call, Leaf

# Norms predict an effect only roughly, and miss the directions that later layers magnify. So an effect has a rank of
# its own only this many times above or below the typical one. `benchmarks.precision_plans --dumps` measures that.
_FAR_ABOVE, _FAR_BELOW = 2.5, 10.0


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
        if layer.module in by_module:
            by_module[layer.module].join(layer)
        else:
            by_module[layer.module] = msgspec.structs.replace(layer)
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
    """From a plain run. A module's own error is what its weights' errors predict, and what exceeds the prediction.

    One that shows neither may still have an error that is hidden in the drift, so it gets no effect.
    """
    target, layers = diagnosis.pairing.target, list[Layer]()
    own_errors: dict[str, list[tuple[Observation, float]]] = defaultdict(list)
    kind = "module" if target.dump.holds("modules") else "api"
    for call in target.calls:
        around = _module_around(call) if call.kind == kind else None
        if around is not None and (outputs := _measured(diagnosis, call.tensors("output"))):
            error = max(output.error for output in outputs)
            layers.append(Layer(call.module, accumulated_error=error, kind=around.op))
            if error and (of_weights := _error_of_weights(diagnosis, call, outputs[0])):
                own_errors[call.module].append((outputs[0], of_weights))
    for value in diagnosis.observations:
        if value.error and value.scope is not None and (excess := _excess(value)):
            own_errors[value.scope.module].append((value, excess))
    layers, reach = ranked(layers), _reach(diagnosis) if own_errors else {}
    for layer in layers:
        own = own_errors.get(layer.module, [])
        layer.own_error = max((error for _, error in own), default=0.0)
        if squares := [reach[value] * error**2 for value, error in own if reach.get(value)]:
            layer.effect = math.sqrt(sum(squares))
        elif not (own or layer.accumulated_error):
            layer.effect = 0.0
    _level_effects(layers)
    return ranked(layers)


def _module_around(call: Call | None) -> Call | None:
    """A module call itself, or the innermost one around an op."""
    while call is not None and call.kind != "module":
        call = call.parent
    return call


def _level_effects(layers: list[Layer]) -> None:
    """Those that are too near the typical effect to be told from it all get that one, and so share a rank."""
    typical = statistics.median_low([layer.effect for layer in layers if layer.effect] or [0.0])
    for layer in layers:
        if layer.effect and typical / _FAR_BELOW < layer.effect < typical * _FAR_ABOVE:
            layer.effect = typical


def _measured(diagnosis: Diagnosis, leaves: Iterable[Leaf]) -> list[Observation]:
    at = diagnosis.graph.at
    return [at[leaf] for leaf in leaves if leaf in at and leaf.is_float and not at[leaf].is_hidden]


def _error_of_weights(diagnosis: Diagnosis, call: Call, output: Observation) -> float:
    """That of the largest, which passes a matrix product at its mean gain. It cannot exceed what the output shows."""
    given = _measured(diagnosis, call.tensors("parameters", *INPUTS))
    weights = [value for value in given if value.role in ("weight", "state") and not value.has_other_shape]
    if not any(value.error for value in weights):
        return 0.0
    weight = max(weights, key=lambda value: value.leaf.size)
    gain, data = 1.0, next((value.leaf for value in given if value not in weights), None)
    if data is not None and len(weight.leaf.shape) > 1 and rms(output.leaf):
        terms = math.prod(weight.leaf.shape[1:] if len(weight.leaf.shape) > 2 else data.shape[-1:])
        gain = rms(data) * rms(weight.leaf) * math.sqrt(terms) / rms(output.leaf)
    return min(weight.error * gain, output.error)


def _excess(value: Observation) -> float:
    """What a forward value's error has beyond the inherited one, if that is more than the prediction's scatter."""
    if value.phase != "forward" or value.role not in ("output", "passed") or value.is_hidden:
        return 0.0
    terms = value.terms
    explained = terms.inherited + terms.cancellation + terms.jump + terms.measured
    if value.error <= explained or not value.leaf.is_float or value.has_other_shape:
        return 0.0
    return math.sqrt(value.error**2 - min(value.inherited, explained / MARGIN) ** 2)


def _reach(diagnosis: Diagnosis) -> dict[Observation, float]:
    """To the last output that is more than a number: the logits, and not a cache or the loss."""
    results = (value for value in diagnosis.observations if diagnosis.results.get(value) in ("outputs", "loss"))
    outputs = [value for value in results if value.leaf.is_float and value.phase == "forward"]
    if not outputs:
        return {}
    last = max(reversed(outputs), key=lambda value: value.leaf.size > 1)
    return reach_of_values(diagnosis.graph, last)
