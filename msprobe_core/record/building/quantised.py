"""How a runtime says that a call is quantised. docs/backends.md shows its use."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec import to_builtins

from msprobe_core.dump.entries import Entry
from msprobe_core.errors import MsprobeError
from msprobe_core.numerics.dtypes import roundoff
from msprobe_core.quantisation.activations import Steps
from msprobe_core.quantisation.grids import rms_of
from msprobe_core.quantisation.layers import Affine, QuantisedLayer
from msprobe_core.record.quantised.described import DescribedLayer, ReadWeight

__all__ = ["Quantiser", "Steps"]


class Quantiser(NamedTuple):
    bits: int = 0
    """Those of each code of the layer's weight, which is handed over as the floats that the codes stand for."""
    input: Steps | None = None
    """The steps to which the layer rounds its input."""
    output: Steps | None = None
    """The steps on which the call's first output lies."""


def quantised_keys(
    quantiser: Quantiser, given: Any, output: Any, weights: Mapping[str, Any], read: ReadWeight
) -> Entry:
    """What the call's record says of it."""
    keys = {"output_steps": to_builtins(quantiser.output)} if quantiser.output else {}
    if not quantiser.bits:
        return keys
    if np.ndim(weights.get("weight", 0)) < 2:
        raise MsprobeError(
            "A layer with quantised weights needs the parameter `weight`: the floats that they stand for."
        )
    given, output, weight = np.asarray(given), np.asarray(output), np.asarray(weights["weight"], np.float32)
    bias = np.asarray(weights["bias"], np.float32) if "bias" in weights else None
    if weight.ndim == 2 and given.dtype.kind not in "iu":
        rows, results = (own.reshape(-1, own.shape[-1])[:16].astype(np.float32) for own in (given, output))
        turns = [own for own in (weight, weight.T) if own.shape == (results.shape[1], rows.shape[1])] or [weight]
        weight = min(
            turns, key=lambda own: rms_of(rows @ own.T + (0 if bias is None else bias) - results) if turns[1:] else 0
        )
    weight = np.ascontiguousarray(weight)
    layer = QuantisedLayer.of(weight, given, roundoff(output.dtype.name), quantiser.bits)
    assert layer is not None
    layer.inputs = quantiser.input
    return {**keys, "quantised": DescribedLayer(layer, Affine(weight, bias), read).entry(given, output)}
