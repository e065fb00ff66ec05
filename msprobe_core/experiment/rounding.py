"""The noise of a precision. What it does to a model that is known to be right is what rounding explains."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from msprobe_core.experiment.models import LiveModel, cast
from msprobe_core.numerics.dtypes import Array, roundoff

_FIRST_LOOK = 64  # elements, which settle it for nearly every tensor
_NOISE = np.random.default_rng(0).uniform(-2, 2, 65_521).astype(np.float32)  # a prime, so that no two rows are alike


def rounded(values: Array, dtype: str) -> Array:
    """As `dtype` would hold the values. If they are that coarse already, they move by about one rounding."""
    if "float" not in values.dtype.name or _are_whole(values):
        return values
    if roundoff(dtype) > roundoff(values.dtype.name):
        return cast(values, dtype).astype(values.dtype)
    wide = values.astype(np.promote_types(np.float32, values.dtype) if values.itemsize > 2 else np.float32)
    noise = np.resize(_NOISE[: values.size], values.shape) * roundoff(values.dtype.name)
    moved = wide + wide * noise
    return np.where(wide == np.rint(wide), values, moved.astype(values.dtype))  # a mask may be among the values


def _are_whole(values: Array) -> bool:
    """Then they are masks, positions or timesteps, which a healthy model does not round."""
    head = values.flat[:_FIRST_LOOK]
    return np.array_equal(head, np.rint(head)) and np.array_equal(values, np.rint(values))


def round_weights(model: LiveModel, weights: Sequence[tuple[Any, Array]], dtype: str) -> None:
    for tensor, values in weights:
        if "float" in values.dtype.name:
            model.experiments.write(tensor, rounded(values, dtype))
