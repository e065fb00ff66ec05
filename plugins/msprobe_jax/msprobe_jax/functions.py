"""Keep the ops of a call that reach a result, and give a function without Flax the form of a model."""

from collections import Counter
from typing import Any

import numpy as np

from msprobe_jax.layers import Layer
from msprobe_jax.marks import UPDATING, Note, Path, Site, is_array
from msprobe_jax.values import Event, Item, TracedOp, Value, events_in


def finished(items: list[Item], inputs: list[Value], outputs: list[Value], name: str) -> list[Item]:
    """Beside gradients, only the loss is a result: the rest is logging."""
    passes = events_in(items, "gradients")
    items = _live(items, {loss for event in passes for loss in event.section("loss")} if passes else set(outputs))
    if events_in(items, "call") or (not passes and events_in(items, *UPDATING)):
        return items
    if not passes:
        return [_module(Site(Layer(name, {})), items, inputs, outputs, {})]
    found: list[Item] = []
    ops: list[TracedOp] = []
    for item in items:
        if isinstance(item, TracedOp):
            ops.append(item)
            continue
        if item in passes:
            # Where the model ends and the loss begins is not known. So it has no outputs, and the last op follows it.
            paths = {value.origin[0]: path for path, value in item.values["weights"].items()}
            data = {value.origin[0] for op in ops for value in op.inputs} - paths.keys()
            inside = _layers(ops[:-1], paths)
            model = _module(Site(Layer(item.note.facts, {})), inside, [x for x in inputs if x in data], [], {})
            model.values["tree"], model.source = item.values["weights"], item.source
            found += [model, *ops[-1:]]
            ops = []
        found.append(item)
    return found


def _live(items: list[Item], needed: set[Value]) -> list[Item]:
    kept = []
    for item in reversed(items):
        if isinstance(item, Event):
            needed.update(item.section("inputs"), item.section("outputs"), item.section("buffers_after"))
            item.inside = _live(item.inside, needed)
        else:
            item.outputs = [value for value in item.outputs if value in needed and is_array(value.array)]
            if not item.outputs:
                continue
            needed.update(item.inputs)
        kept.append(item)
    return kept[::-1]


def _layers(ops: list[TracedOp], paths: dict[Value, Path]) -> list[Item]:
    """An op that takes a weight is a layer, together with the addition of a bias to its result."""
    found: list[Item] = []
    neighbours = Counter(path[:-1] for path in paths.values())
    for op in ops:
        weights = [value for value in op.inputs if value.origin[0] in paths]
        data = [value for value in op.inputs if value not in weights and not value.is_literal]
        last = found[-1] if found else None
        if not weights or all(value.origin[0] in paths for value in op.outputs):
            found.append(op)
        elif op.name == "add" and isinstance(last, Event) and len(last.inside) == 1 and data == last.section("outputs"):
            last.inside.append(op)
            last.values["outputs"], last.values["parameters"]["bias",] = dict(enumerate(op.outputs)), weights[0]
        else:
            is_linear = op.name in ("dot_general", "matmul", "dot") and weights == op.inputs[1:]
            layer = Layer("Linear", {}, layouts={"weight": np.transpose}) if is_linear else Layer("", {})
            path = paths[weights[0].origin[0]]
            path = path[:-1] if path[:-1] and neighbours[path[:-1]] <= 2 else path
            named = {(f"weight{place or ''}",): weight for place, weight in enumerate(weights)}
            found.append(_module(Site(layer, path=path), [op], data, op.outputs, named))
    return found


def _module(site: Site, inside: list[Item], inputs: list[Value], outputs: list[Value], weights: Any) -> Event:
    values: dict[str, dict[Any, Value]] = {
        "inputs": dict(enumerate(value for value in inputs if is_array(value.array))),
        "outputs": dict(enumerate(value for value in outputs if is_array(value.array))),
        "parameters": weights,
        "tree": weights or {("",): Value()},
        "buffers": {},
        "buffers_after": {},
    }
    return Event(Note("call", {}, site), values, inside[0].source if inside else "", inside=inside)
