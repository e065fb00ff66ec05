"""Float8 weights that are stored beside their scales: one for all, for each row, or for each block."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from msprobe_core.checkpoint.contents import Checkpoint
from msprobe_core.checkpoint.measures import WeightDifference
from msprobe_core.checkpoint.weights import Computed, StoredWeight, paired_blocks
from msprobe_core.numerics.dtypes import Array, roundoff

_SCALES = ("_scale_inv", "_scale")  # despite the name, both multiply
_SLACK = 2 * roundoff("bfloat16")  # a quantiser may divide in bfloat16, and store the scale so


@dataclass(frozen=True)
class Dequantised(Computed):
    stored: StoredWeight
    scales: StoredWeight
    """With as many axes as `stored`."""

    def rows(self, start: int, count: int) -> Array:
        values = self.stored.narrow(0, start, count).array().astype(np.float32)
        scales = self.scales.array().astype(np.float32)
        for axis, (length, blocks) in enumerate(zip(self.stored.shape, self.scales.shape)):
            if blocks > 1:
                places = np.arange(start, start + count) if axis == 0 else np.arange(length)
                scales = scales.take(places // block_length(length, blocks), axis)
        return values * scales


def apply_scales(checkpoint: Checkpoint, other: Checkpoint) -> None:
    """Scale the weights that only one of the two has quantised. The others are compared as they are stored."""
    first, second = _scale_names(checkpoint), _scale_names(other)
    for side, ours, opposite, theirs in ((checkpoint, first, other, second), (other, second, checkpoint, first)):
        for name, scale_name in ours.items():
            if not theirs or (name in opposite.weights and name not in theirs):
                _dequantise(side, name, scale_name)


def quantisation_of(weight: StoredWeight) -> Dequantised | None:
    source = weight.pieces[0].source if weight.pieces else None
    return source if isinstance(source, Dequantised) else None


def is_quantised_from(quantised: StoredWeight, original: StoredWeight, measured: WeightDifference) -> bool:
    """Whether each element is within half a step of the grid, and the errors have no common factor."""
    source = quantisation_of(quantised)
    if source is None or quantisation_of(original) is not None:
        return False
    dtype = source.stored.dtype
    relative = roundoff(dtype.name)
    smallest_step = float(ml_dtypes.finfo(dtype).smallest_subnormal) * float(abs(source.scales.array()).max())
    for ours, theirs in paired_blocks(quantised, original):
        exact = theirs.array().astype(np.float32)
        if (abs(ours.array() - exact) > (relative + _SLACK) * abs(exact) + smallest_step / 2).any():
            return False
    gap = abs(measured.target_norm - measured.golden_norm) / max(measured.golden_norm, measured.target_norm)
    return gap <= _SLACK + 4 * relative / math.sqrt(original.size)


def _scale_names(checkpoint: Checkpoint) -> dict[str, str]:
    weights = checkpoint.weights
    return {
        name: name + ending
        for name, weight in weights.items()
        for ending in _SCALES
        if weight.dtype.name.startswith("float8") and name + ending in weights
    }


def _dequantise(checkpoint: Checkpoint, name: str, scale_name: str) -> None:
    stored, scales = checkpoint.weights[name], checkpoint.weights[scale_name]
    shape = (*scales.shape, *[1] * (len(stored.shape) - len(scales.shape)))
    fits = len(shape) == len(stored.shape) and all(map(block_length, stored.shape, shape))
    if not fits:
        del checkpoint.weights[name]
        checkpoint.unread[name] = f"its scales, of shape {list(scales.shape)}, do not divide it into blocks"
    else:
        row_bytes = 4 * math.prod(stored.shape[1:])
        source = Dequantised(row_bytes, stored, StoredWeight.of(scales.array().reshape(shape)))
        checkpoint.weights[name] = StoredWeight.stored(source, 0, np.dtype(np.float32), stored.shape)
    checkpoint.leave_out(scale_name, "a scale that was applied to its weight")
    if (input_scale := name.removesuffix("weight") + "input_scale") in checkpoint.weights:
        checkpoint.leave_out(input_scale, "a scale of activations, which the unquantised model lacks")


def block_length(length: int, blocks: int) -> int:
    """A power of two, of which the last block may be a part; or else an even share. 0 if neither fits."""
    if not (length and blocks):
        return 0
    power = 1 << (math.ceil(length / blocks) - 1).bit_length()
    if math.ceil(length / power) == blocks:
        return power
    return 0 if length % blocks else length // blocks
