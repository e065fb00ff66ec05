"""Add the calls and the gradients of a marked run to a dump."""

from collections import Counter, defaultdict
from string import ascii_lowercase
from typing import Any

import jax.numpy as jnp
import numpy as np

from msprobe_core.record.building.builder import DumpBuilder
from msprobe_jax.marks import is_array
from msprobe_jax.updates import add_update, frozen_weights
from msprobe_jax.values import Event, Item, TracedOp, Value, all_items, events_in
from msprobe_jax.weights import WeightNames

_WITH_CONSTANTS = ("add", "sub", "mul", "div", "pow")
_MOVING_AXES = {"transpose", "reshape", "dot_general", "gather", "conv_general_dilated"}


class StepReport:
    def __init__(self, dump: DumpBuilder, is_first_step: bool, forward: "StepReport | None" = None) -> None:
        """With `forward`, which has added the same calls already, only their gradients are added."""
        self.dump, self.names = dump, WeightNames()
        self._adds_calls = forward is None
        self.added: dict[tuple[str, int], Any] = forward.added if forward else {}
        """What the builder gave for each module call, by its path and its number."""
        self._is_first_step = is_first_step
        self._counts: Counter[str] = Counter()
        self._images: set[Value] = set()
        self._without_gradients: list[tuple[Event, Any]] = []

    def add(self, items: list[Item]) -> None:
        self.names.name(items)
        self._images = _channels_last(items)
        frozen = frozen_weights(items)
        for item in items:
            if isinstance(item, TracedOp) or item.note.kind == "call":
                self._add_forward(item, None)
            elif item.note.kind == "gradients":
                pairs = ((item.values["weights"][path], own) for path, own in item.values["gradients"].items())
                self._add_backward({weight.origin[0]: own for weight, own in pairs if weight.origin[0] not in frozen})
            elif item.note.kind == "clipping":
                self.dump.add_clipping(next((norm.array for norm in item.section("norm")), None), item.source)
            elif item.note.kind == "update":
                add_update(self.dump, self.names, item, items, frozen)
        self._add_backward({})

    def _add_forward(self, item: Item, outer: str | None) -> None:
        if isinstance(item, TracedOp):
            self._add_op(item, outer)
            return
        layer, path = item.note.facts.layer, item.path
        self._without_gradients.append((item, key := (path, self._counts[path])))
        for inner in item.inside:
            if isinstance(inner, TracedOp) or inner.note.kind == "call":
                self._add_forward(inner, path)
        self._counts[path] += 1
        if not self._adds_calls:
            return
        inputs, outputs = ([self._shown(value) for value in item.section(name)] for name in ("inputs", "outputs"))
        parameters, buffers, after = (self._state(item, name) for name in ("parameters", "buffers", "buffers_after"))
        if layer.kind == "BatchNorm" and "running_var" in after:
            # PyTorch averages the unbiased variance and Flax the biased one, so only the first update can be restated.
            before, new = buffers.pop("running_var"), after.pop("running_var")
            if self._is_first_step and not key[1]:
                share = (new - (1 - layer.settings["momentum"]) * before) / max(np.size(inputs[0]) // new.size - 1, 1)
                buffers["running_var"], after["running_var"] = before, new + share
        if layer.op:
            settings = {} if layer.op == "dropout" else layer.settings  # it may be switched off, and keeps its rate
            self.dump.add_op(path, layer.op, inputs, outputs, parameters | buffers, item.source, settings=settings)
        state = {"settings": layer.settings, "buffers": buffers, "buffers_after": after}
        self.added[key] = self.dump.add_call(path, layer.kind, inputs, outputs, parameters, item.source, **state)

    def _add_op(self, op: TracedOp, outer: str | None) -> None:
        is_cast_of_weight = all(value.origin[0] in self.names.paths for value in op.outputs)
        if is_cast_of_weight or not self._adds_calls:
            return
        inputs, weights, settings = [], {}, dict[str, Any]()
        for value in op.inputs:
            whole, indices = value.origin
            if whole in self.names.paths:
                parts = self.names.parts(whole)
                part = next((part for part in parts if part.indices == indices), parts[0])
                weights[part.label if part.module == outer else part.name] = self.names.shown(value, part.layout)
            elif value.is_literal:
                if op.name in _WITH_CONSTANTS and len(op.inputs) == 2 and np.asarray(value.array).itemsize >= 4:
                    settings["other"] = np.asarray(value.array)[()]
                elif op.name == "where" and len(op.inputs) == 3 and not np.ndim(value.array):
                    inputs.append(np.asarray(value.array).item())
            elif is_array(value.array):
                inputs.append(self._shown(value))
        if op.name == "gelu":
            settings["approximate"] = "tanh" if "tanh" in op.primitives else "none"
        elif op.name in ("argmax", "argmin") and op.primitives.keys() == {op.name}:
            settings["dim"] = op.primitives[op.name]["axes"][0]
        elif op.name == "einsum" and (subscripts := _subscripts(op)):
            settings["subscripts"] = subscripts
        elif op.name == "top_k":
            settings.update(k=op.primitives[op.name]["k"], dim=-1)
        self.dump.add_op(outer, op.name, inputs, [*map(self._shown, op.outputs)], weights, op.source, settings=settings)

    def _add_backward(self, of_weights: dict[Value, Value]) -> None:
        """A weight's gradient is the sum over all its uses. It goes to its module's first call."""
        calls, self._without_gradients = self._without_gradients, []
        has_flow = any(call.gradients for call, _ in calls)  # a function without Flax shows only its weights' gradients
        first = {call.path: call for call, _ in reversed(calls) if call.gradients or not has_flow}
        keys = dict(calls)
        for call in _backward_order([call for call in keys if not any(call in outer.inside for outer in keys)]):
            outputs, inputs = (self._gradients(call, section) for section in ("outputs", "inputs"))
            parameters = {}
            for label, (value, layout) in self.names.state(call, "parameters").items():
                whole, indices = value.origin
                gradient = of_weights.get(whole)
                if first.get(call.path) is call and gradient and np.shape(gradient.array) == np.shape(whole.array):
                    parameters[label] = layout(np.asarray(gradient.array)[(*indices, ...)])
            self.dump.add_gradients(self.added[keys[call]], outputs, inputs, parameters)

    def _gradients(self, call: Event, section: str) -> list[Any]:
        found = []
        for place, value in call.values[section].items():
            gradient = call.gradients.get((section, place))
            fits = gradient is not None and np.shape(gradient.array) == np.shape(value.array)
            found.append(self._shown(value, gradient) if fits else None)
        return found

    def _state(self, call: Event, section: str) -> dict[str, Any]:
        return {label: self.names.shown(*weight) for label, weight in self.names.state(call, section).items()}

    def _shown(self, value: Value, gradient: Value | None = None) -> Any:
        """The value or its gradient, with the channels of an image first."""
        if value in self._images:
            return self.names.shown(gradient or Value(value.array, (value, (-1,))), lambda x: np.moveaxis(x, -1, 1))
        return (gradient or value).array


def _subscripts(op: TracedOp) -> str:
    """The equation of an einsum that is one product, for the factors in the order of the trace. Else empty."""
    steps = list(op.primitives)
    is_one_product = steps[0] == "dot_general" and set(steps[1:]) <= {"transpose", "convert_element_type"}
    if not is_one_product or len(op.inputs) != 2:
        return ""
    summed, shared = op.primitives["dot_general"]["dimension_numbers"]
    letters = iter(ascii_lowercase)
    left, right = ([next(letters) for _ in np.shape(value.array)] for value in op.inputs)
    for ours, theirs in (*zip(*summed), *zip(*shared)):
        right[theirs] = left[ours]
    result = [left[axis] for axis in shared[0]] + [axis for axis in left + right if (axis in left) != (axis in right)]
    if "transpose" in steps:
        result = [result[axis] for axis in op.primitives["transpose"]["permutation"]]
    return f"{''.join(left)},{''.join(right)}->{''.join(result)}"


def _backward_order(calls: list[Event]) -> list[Event]:
    return [own for call in reversed(calls) for own in (*_backward_order(events_in(call.inside, "call")), call)]


def _channels_last(items: list[Item]) -> set[Value]:
    """What convolutions take and give, and all that is computed from or into that with the axes in place."""
    found: list[Value] = []
    neighbours: dict[Value, list[Value]] = defaultdict(list)
    for item in all_items(items):
        if isinstance(item, TracedOp):
            values = item.inputs + item.outputs
            is_linking = _MOVING_AXES.isdisjoint(item.primitives)
        else:
            values = item.section("inputs") + item.section("outputs")
            op = item.note.facts.layer.op if item.note.kind == "call" else ""
            is_linking = op in ("batch_norm", "group_norm", "dropout")
            found += [value for value in values if op.startswith("conv") and jnp.ndim(value.array) == int(op[-2]) + 2]
        images = [value for value in values if is_linking and jnp.ndim(value.array) > 3]
        for value in images:
            neighbours[value] += [other for other in images if other.array.ndim == value.array.ndim]
    for value in found:
        found += neighbours.pop(value, [])
    return set(found)
