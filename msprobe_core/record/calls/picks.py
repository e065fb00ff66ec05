"""The number that an op outside the model takes from each row of logits, such as a token's log-probability."""

import math
from typing import Any

import numpy as np

from msprobe_core.dump.entries import number
from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.backend import Tensors
from msprobe_core.record.collectors import LiveRecord
from msprobe_core.record.step import StepRecording

_MOST_PICKED = 1 << 16  # a batch of tokens
_MOST_PROBABILITIES = 1 << 24


def note_picked(recording: StepRecording, record: LiveRecord, scores: Any, output: Any) -> None:
    """Only where there is at most one for each row. A whole row would show which token is the likeliest."""
    context, tensors = recording.collector.context, recording.hooks.tensors
    is_wanted = recording.collector.wants_sketches and context.config.sketches and tensors.can_fetch()
    if not (is_wanted and isinstance(scores, tensors.type) and isinstance(output, tensors.type)):
        return
    shape, count, vocabulary = tuple(scores.shape), math.prod(output.shape), context.values.vocabulary
    width = max(filter(vocabulary.is_size, shape), default=0)
    is_part = record.api is not None and "getitem" in record.api.name and width in output.shape
    if not width or is_part or not 0 < count <= min(_MOST_PICKED, math.prod(shape) / min(width, vocabulary.largest)):
        return
    if tensors.describe(scores)["dtype"] != tensors.describe(output)["dtype"]:
        picked = _of_samples(tensors, scores, output)
    else:
        picked = tensors.to_numpy(output)
    if picked is not None and picked.dtype.kind not in "iub":
        record.body["picked"] = [number(float(f"{value:.8g}")) for value in picked.astype(float).ravel()]


def _of_samples(tensors: Tensors, weights: Any, tokens: Any) -> Array | None:
    """Sampled tokens are concealed, and their probabilities stand for them."""
    picked = tensors.to_numpy(tokens)
    if picked is None or picked.dtype.kind not in "iu":
        return picked
    probabilities = tensors.to_numpy(weights) if math.prod(weights.shape) <= _MOST_PROBABILITIES else None
    if probabilities is None:
        return None
    probabilities = probabilities.astype(np.float32, copy=False)
    return np.asarray(np.take_along_axis(probabilities, picked, -1) / probabilities.sum(-1, keepdims=True))
