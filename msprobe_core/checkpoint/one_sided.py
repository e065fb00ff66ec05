"""What one checkpoint may hold and the other lack, although the conversion is sound."""

import re
from collections import Counter
from functools import cache

import numpy as np

from msprobe_core.checkpoint.contents import Checkpoint
from msprobe_core.checkpoint.measures import narrowest, unordered_hash
from msprobe_core.checkpoint.training_state import PROGRESS, is_counter
from msprobe_core.checkpoint.weights import StoredWeight

_AVERAGE = re.compile(r"(\w+_)?(ema|swa)(_\w+)?")
_OTHER_RUNTIME = re.compile(
    r"(.*/)?(onnx|openvino|coreml)/.*|.*\.(onnx|onnx_data|h5|keras|msgpack|ot|tflite|gguf|mlmodel)|.*openvino_model.*"
)
_SNAPSHOT = re.compile(r"(checkpoint-\d+|latest)/")


def leave_out_spare(side: Checkpoint, other: Checkpoint) -> None:
    """Before pairing: further versions of the model, where the other side has just the model."""
    other_names = [*other.names(), *other.opaque_files]
    if side.is_from_training and not other.is_from_training:
        groups = {name: re.split(r"[./]", name)[0] for name in side.names()}
        averages = [name for name, group in groups.items() if _AVERAGE.fullmatch(group)]
        has_average = any(_AVERAGE.fullmatch(re.split(r"[./]", name)[0]) for name in other_names)
        if not has_average and side.weights.keys() - averages:
            for name in averages:
                side.leave_out(name, "averaged weights of a training, which the exported model lacks")
    theirs = {match[0] for match in map(_SNAPSHOT.match, other_names) if match}
    if not all(map(_SNAPSHOT.match, side.weights)):
        for name in [*side.names(), *side.opaque_files]:
            if (snapshot := _SNAPSHOT.match(name)) and snapshot[0] not in theirs:
                side.leave_out(name, "a step of the training beside the model, which the other side lacks")
    for name in [name for name in side.opaque_files if name not in other.opaque_files]:
        if _OTHER_RUNTIME.fullmatch(name):
            side.leave_out(name, "an export for another runtime, which the other side lacks")
    for part in reversed(side.parts):
        names = [name for name in part if name in side.weights]
        if other.weights.keys().isdisjoint(names) and _is_second_copy(names, side):
            for name in names:
                side.leave_out(name, "a second copy of the model, which the other side lacks")


def reason_to_lack(name: str, weight: StoredWeight, other: Checkpoint) -> str | None:
    """After pairing: an entry that no model loads, if the other side has none of its kind in any layer."""
    last = name.rpartition(".")[2]
    reason = _derived(name, last, weight)
    ending = tuple(name.split(".")[-2:] if last == "bias" else [last])
    if reason and not any(tuple(theirs.split(".")[-len(ending) :]) == ending for theirs in other.weights):
        return f"{reason}, which the other side does not store"
    return None


def _derived(name: str, last: str, weight: StoredWeight) -> str | None:
    if last == "num_batches_tracked":
        return "a batch norm's count of batches"
    if "_extra_state" in name:
        return "a module's extra state"
    if weight.size == 1 and is_counter(name):
        return PROGRESS
    if last == "inv_freq":
        return "the frequencies of a rotary embedding"
    if last == "position_ids" and np.array_equal(weight.array().ravel(), np.arange(weight.size)):
        return "the positions 0, 1, 2 and so on"
    if last == "masked_bias" and weight.size == 1:
        return "the value of masked scores"
    is_square = len(weight.shape) == 4 and weight.shape[:3] == (1, 1, weight.shape[3])
    if is_square and np.array_equal(weight.array()[0, 0], np.tri(weight.shape[3], dtype=bool)):
        return "a causal mask"
    return None


def _is_second_copy(names: list[str], side: Checkpoint) -> bool:
    """Whether other files hold the elements of each of these weights, under any name, in any order and dtype."""
    ours = [side.weights[name] for name in names]
    rest = [side.weights[name] for name in side.weights.keys() - names]
    if not ours or 2 * sum(weight.size for weight in ours) < _largest_part(side):
        return False
    hashed, sizes = cache(unordered_hash), Counter(weight.size for weight in rest)

    def is_copy(weight: StoredWeight) -> bool:
        alike = (other for other in rest if other.size == weight.size)
        return any(hashed(weight, dtype := narrowest(weight, other)) == hashed(other, dtype) for other in alike)

    return all(sizes[weight.size] for weight in ours) and all(map(is_copy, ours))


def _largest_part(side: Checkpoint) -> int:
    return max(sum(side.weights[name].size for name in part if name in side.weights) for part in side.parts)
