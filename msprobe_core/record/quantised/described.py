"""The key `quantised` of a record."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import structs, to_builtins

from msprobe_core.dump.entries import Entry
from msprobe_core.numerics.dtypes import Array
from msprobe_core.quantisation.grids import rms_of
from msprobe_core.quantisation.layers import Affine, LayerErrors, QuantisedLayer
from msprobe_core.record.collectors import LiveRecord
from msprobe_core.record.step import StepRecording

ReadWeight = Callable[[Array, str, bool], Entry]
"""Takes an array, its name, and whether the task may save it."""


def read_effective_weight(recording: StepRecording, call: LiveRecord, tensor: Any, name: str, may_save: bool) -> Entry:
    path = f"quantised.parameters.{name}"
    if may_save:
        return recording.read_tensor(call, None, True, tensor, path)
    return recording.collector.context.values.entry_aside(tensor, f"{call.name}.{path}", sketched=True)


class DescribedLayer:
    """A quantised layer whose weight has been read for this step."""

    def __init__(self, layer: QuantisedLayer, affine: Affine, read: ReadWeight, unexplained: float = 0.0) -> None:
        weight, bias = affine
        self._layer, self._unexplained = layer, unexplained
        self._entry: Entry = {"grid": to_builtins(layer.grid), "weight": read(weight, "weight", True)}
        if weight.ndim == 2 and len(layer.gains):  # the other run may keep it either way round
            self._entry["transposed"] = read(weight.T, "transposed", False)
        if bias is not None and bias.any():
            self._entry["bias"] = read(bias, "bias", True)

    def entry(self, given: Array, output: Array) -> Entry:
        """The key `quantised` of one of its calls."""
        with np.errstate(all="ignore"):
            errors = self._layer.errors(given, rms_of(output.astype(np.float32)))
        errors, self._unexplained = structs.replace(errors, unexplained=self._unexplained), 0.0
        if not math.isfinite(sum(structs.astuple(errors))):
            errors = LayerErrors(0.0)
        described: dict[str, Any] = {"errors": errors, "inputs": self._layer.inputs}
        return {**self._entry, **to_builtins(described)}
