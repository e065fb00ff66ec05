"""A quantised layer is compared as the linear map that it stands for, and not by its storage or the ops inside it."""

import math
from dataclasses import replace

from msgspec import structs

from msprobe_core.compare.pair.common_part import copy_of, linked
from msprobe_core.dump.records import Call, Dump, Leaf, Record


def with_effective_weights(dump: Dump, other: Dump) -> Dump:
    """Layers that both runs quantise alike stay as they were recorded, and are held to each other's bits."""
    layers = [call for call in dump.calls if call.form.quantised]
    if not layers:
        return dump
    schemes, paths = set(map(_scheme, other.calls)), {call.module for call in other.calls}
    copies = {call: copy_of(call) for call in dump.calls}
    for call in layers:
        if _scheme(call) in schemes:
            copies[call].form = structs.replace(call.form, quantised=None)
        elif (
            call.parent and call.module not in paths and call.parent.module in paths and _only_wraps(call.parent, call)
        ):
            _fold(copies[call.parent], _with_quantisers(call.parent, call))
        else:
            _fold(copies[call], call.record)
    return replace(dump, calls=linked(copies))


def _scheme(call: Call) -> object:
    quantised = call.form.quantised
    return quantised and (call.module, call.op, quantised.grid.format, quantised.grid.scope)


def _fold(copy: Call, record: Record) -> None:
    assert record.quantised is not None
    weight, bias = record.quantised.weight, record.quantised.bias
    parameters = {"weight": weight, "bias": bias} if bias else {"weight": weight}
    copy.form = structs.replace(record, parameters=parameters, buffers=None, buffers_after=None, computes_in=None)
    copy.leaves = tuple(structs.replace(leaf, call=copy) for leaf in Call.of(copy.name, copy.form).leaves)


def _ends(call: Call) -> list[Leaf]:
    return call.tensors("input", "kwargs", "output")


def _only_wraps(wrapper: Call, layer: Call) -> bool:
    """Whether it hands its input to the layer, at most rounded, and returns the layer's output."""
    outer, inner = _ends(wrapper), _ends(layer)
    if len(outer) != 2 or outer[0].shape != inner[0].shape or outer[1].statistics != inner[1].statistics:
        return False
    others = (call for call in (wrapper, *wrapper.children) if call is not layer)
    is_handed_on = outer[0].statistics == inner[0].statistics or inner[0].tensor.steps is not None
    return is_handed_on and not any(call.form.parameters or call.form.quantised for call in others)


def _with_quantisers(wrapper: Call, layer: Call) -> Record:
    """The wrapper's record as that of one layer, which rounds its own input."""
    (given, _), (rounded, output), quantised = _ends(wrapper), _ends(layer), layer.form.quantised
    assert quantised is not None
    if (steps := rounded.tensor.steps) is not None:
        high, low = (value or 0.0 for value in given.statistics[:2])
        noise = math.hypot(steps.noise, steps.tolerated_clipping(low, high, given.norm / math.sqrt(given.size)) / 2)
        gain = (quantised.weight.norm or 0.0) / math.sqrt(quantised.weight.shape[0])
        errors = structs.replace(quantised.errors, other=math.hypot(quantised.errors.other, noise * gain))
        quantised = structs.replace(quantised, inputs=steps, errors=errors)
    steps = output.tensor.steps or layer.form.output_steps
    return structs.replace(wrapper.record, quantised=quantised, output_steps=steps, settings=layer.settings)
