"""Notice the modules that are quantised. No other is run again, or read beyond a glance at its matrices."""

import logging
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from msgspec import convert, to_builtins

from msprobe_core.dump.entries import Entry
from msprobe_core.numerics.dtypes import Array, canonical_dtype, roundoff
from msprobe_core.quantisation.activations import Steps, steps_of
from msprobe_core.record.backend import Args, Kwargs
from msprobe_core.record.calls.module_tree import named_modules
from msprobe_core.record.collectors import LiveRecord
from msprobe_core.record.isolation.isolator import experiments_of
from msprobe_core.record.quantised.described import DescribedLayer, read_effective_weight
from msprobe_core.record.quantised.finder import WeightFinder
from msprobe_core.record.quantised.storage import StoredWeights, holds_quantised_weight
from msprobe_core.record.step import StepRecording

log = logging.getLogger("msprobe")

_CASTS = ("to", "type", "astype")


@cache
def may_round(op: str) -> bool:
    return op in _CASTS or "quant" in op or op.strip("_") in ("round", "rint", "bucketize")


class QuantisedLayers:
    """Of one recording. `describe` runs under its guard."""

    def __init__(self, recording: StepRecording) -> None:
        self._recording, self._hooks = recording, recording.hooks
        self._is_wanted = recording.collector.wants_sketches and recording.inputs and recording.outputs
        self._is_wanted &= recording.level.reads_modules and recording.hooks.experiments is not None
        self._layers: dict[int, DescribedLayer | None] = {}
        """By the id of each module that has been looked at."""
        self.rounding: set[LiveRecord] = set()
        """The open calls whose own code has rounded something."""

    def concerns(self, call: LiveRecord, module: Any) -> bool:
        return self._is_wanted and (call in self.rounding or self._layers.get(id(module), True) is not None)

    def note_op(self, name: str, call: LiveRecord | None, output: Any, calls: Sequence[LiveRecord]) -> None:
        """An op that `may_round` has ended. `call` is None unless it is recorded."""
        is_cast = name in _CASTS
        if calls and (not is_cast or "8" in str(getattr(output, "dtype", ""))):
            self.rounding.add(calls[-1])
        if call is not None and "quant" in name:
            self.note_steps(call, output)

    def describe(
        self, call: LiveRecord, module: Any, args: Args, kwargs: Kwargs, output: Any, calls: Sequence[LiveRecord]
    ) -> None:
        """A module's call has ended."""
        tensors, rounds = self._hooks.tensors, call in self.rounding
        self.rounding.discard(call)
        given = [value for value in (*args, *kwargs.values()) if issubclass(type(value), tensors.type)]
        is_simple = len(given) == 1 and isinstance(output, tensors.type) and tensors.can_fetch()
        if rounds:
            self.note_steps(call, output)
        if id(module) not in self._layers:
            self._layers[id(module)] = None
            may_wait = self._recording.collector.saves_weights
            if is_simple and (rounds or holds_quantised_weight(self._hooks, module, may_wait)):
                self._layers[id(module)] = self._described(call, module, given[0], output)
        if rounds and calls and self._layers[id(module)] is None and not self._has_layers(module):
            self.rounding.add(calls[-1])  # it may be the quantiser of the layer around it
        if is_simple and (layer := self._layers[id(module)]) is not None:
            arrays = tensors.to_numpy(given[0]), tensors.to_numpy(output)
            if arrays[0] is not None and arrays[1] is not None and arrays[1].size:
                call.body["quantised"] = layer.entry(arrays[0], arrays[1])

    def note_steps(self, call: LiveRecord, output: Any) -> None:
        """Of a call that may have rounded its output and kept it in floats."""
        tensors = self._hooks.tensors
        if self._is_wanted and isinstance(output, tensors.type) and tensors.can_fetch():
            described = tensors.describe(output)
            is_plain = "steps" not in described and 0 < roundoff(canonical_dtype(described["dtype"])) < 0.01
            if is_plain and (values := tensors.to_numpy(output)) is not None and (steps := steps_of(values)):
                call.body["output_steps"] = to_builtins(steps)

    def _has_layers(self, module: Any) -> bool:
        hooks = self._hooks
        for inner in (inner for path, inner in named_modules(hooks, module) if path):
            stored, weight = StoredWeights(hooks, inner), hooks.parameters(inner).get("weight")
            if hooks.packs_weight(inner) or stored.codes or any(matrix is weight for matrix in stored.matrices):
                return True
        return False

    def _described(self, call: LiveRecord, module: Any, given: Any, output: Any) -> DescribedLayer | None:
        hooks = self._hooks
        if self._has_layers(module):
            return None
        steps = call.body.get("output_steps") or hooks.tensors.describe(output).get("steps")
        try:
            with experiments_of(hooks).preserving(module), np.errstate(all="ignore"):
                found = WeightFinder(hooks, module, given, output, convert(steps, Steps | None)).layer()
        except Exception as error:  # a module that is no layer may refuse other inputs in any way
            log.debug("msprobe: %s is not taken for a quantised layer", call.name, exc_info=error)
            return None
        if found is None:
            return None
        layer, explanation = found
        if not len(layer.gains):
            vocabulary = self._recording.collector.context.values.vocabulary
            vocabulary.note_lookup(tuple(given.shape), {"weight": explanation.affine.weight})
        unexplained = 0.0 if explanation.is_whole else explanation.residual
        return DescribedLayer(layer, explanation.affine, partial(self._read, call), unexplained)

    def _read(self, call: LiveRecord, array: Array, name: str, may_save: bool) -> Entry:
        tensor = experiments_of(self._hooks).tensor(array)
        return read_effective_weight(self._recording, call, tensor, name, may_save)
