"""Make up inputs that have the recorded statistics and are valid for their op."""

import math
import re

import numpy as np

from msprobe_core.check.calls.arguments import Arguments, TensorSlot
from msprobe_core.check.calls.cases import RecordedCall, Unjudgeable, dtype_of
from msprobe_core.dump.records import Tensor, nonfinite_counts
from msprobe_core.numerics.dtypes import Array, numpy_dtype
from msprobe_core.ops.names import kernel_name
from msprobe_core.record.values.nested import flatten

_CLASS_LOSSES = re.compile(r"crossentropy|nllloss")
_OVERWRITES = ("scatter", "indexput", "indexcopy", "put", "setitem")  # repeated indices leave the result undefined
_SORTED = {"searchsorted": (0, "sorted_sequence"), "bucketize": (1, "boundaries"), "embeddingbag": (2, "offsets")}
_NEEDS_FORWARD = ("softmax_max", "attention_in")


def inputs_for(case: RecordedCall, arguments: Arguments) -> dict[str, Array]:
    """The values of each slot: the saved ones if all were saved, else seeded ones."""
    if case.has_inputs:
        return {path: case.load(entry) for path, entry in arguments.entries.items()}
    if any(arguments.kwargs.get(key) is not None for key in _NEEDS_FORWARD):
        raise Unjudgeable("it needs the real results of its forward call: record with the task `tensor`")
    name = kernel_name(case.op)
    inputs = {path: generate(entry, index, case.seed) for index, (path, entry) in enumerate(arguments.entries.items())}

    def slots(value: object) -> list[str]:
        return [item.path for item in flatten(value) if isinstance(item, TensorSlot) and inputs[item.path].size]

    if _CLASS_LOSSES.search(name):
        for path in slots(arguments.get(1, "target")):  # the only negative class is the one that is ignored
            if inputs[path].dtype.kind == "i":
                inputs[path] = np.where(inputs[path] < 0, inputs[path].min(), inputs[path])
    if name in _OVERWRITES:
        for path in slots([arguments.args[1:3], arguments.kwargs.get("index")]):
            if inputs[path].dtype.kind == "i":
                inputs[path] = _distinct(inputs[path])
    for path in slots(arguments.get(*_SORTED[name]) if name in _SORTED else None):
        inputs[path] = np.sort(inputs[path])
    if "cholesky" in name:
        for path in slots(arguments.get(0)):
            inputs[path] = _positive_definite(inputs[path])
    if "attention" in name:
        for path in slots([arguments.args[3:], arguments.kwargs]):
            if inputs[path].dtype.name in ("bool", "uint8") and inputs[path].ndim > 1 and inputs[path].any():
                inputs[path] = _causal(inputs[path], marks_visible=name == "scaleddotproductattention")
    return inputs


def generate(entry: Tensor, stream: int, seed: int = 1234) -> Array:
    """Values within the recorded range, both ends included, spread as the recorded mean and norm say."""
    shape, dtype = entry.shape, numpy_dtype(dtype_of(entry))
    size, generator = math.prod(shape), np.random.default_rng([seed, stream])
    finite = entry.finite or entry
    high = finite.max if entry.max_except_inf_nan is None else entry.max_except_inf_nan
    low = finite.min if entry.min_except_inf_nan is None else entry.min_except_inf_nan
    mean, norm = finite.mean, finite.norm
    if not size or entry.uninitialised:
        return np.zeros(shape, dtype)
    if high is None or low is None:
        raise Unjudgeable("the statistics of one of its tensors were not recorded")
    if dtype.kind == "b":
        share = mean if isinstance(mean, float) else (high + low) / 2
        return np.asarray(generator.permutation(size) < round(share * size)).reshape(shape)
    if dtype.kind in "iu":
        values = generator.integers(int(low), int(high), size, endpoint=True)
    else:
        low, high = _finite_range(low, high)
        values = _floats(generator, shape, low, high, mean, norm)
    if size > 1 and (values.min() > low or values.max() < high):
        values[-1], values[0] = low, high
    if dtype.kind not in "iu":
        _add_nonfinite(generator, values, shape, entry)
    return values.astype(dtype, copy=False).reshape(shape)


def _finite_range(low: float, high: float) -> tuple[float, float]:
    """Where a dump has no statistics of the finite elements, those are taken to be of ordinary size."""
    ends = [end for end in (low, high) if math.isfinite(end)]
    return (min(ends), max(ends)) if ends else (-1.0, 1.0)


def _floats(
    generator: np.random.Generator,
    shape: tuple[int, ...],
    low: float,
    high: float,
    mean: float | None,
    norm: float | None,
) -> Array:
    size = math.prod(shape)
    variance = norm * norm / size - mean * mean if norm is not None and mean is not None else math.nan
    if mean is not None and high == 0 and low < 0 and variance > 0.99 * (mean - low) * -mean:
        values = np.zeros(size)  # only the two ends occur, as in an additive mask
        _scatter(generator, values, shape, round(size * mean / low), low)
        return values
    if mean is None or not 0 < variance < math.inf:
        shares = generator.random(size)
        return low * (1 - shares) + high * shares if low < high else np.full(size, float(low))
    values = generator.standard_normal(size, np.float32).astype(
        np.float32 if high - low < 1e30 else np.float64, copy=False
    )
    values *= math.sqrt(variance)
    values += mean
    return np.clip(values, low, high, out=values)


def _add_nonfinite(generator: np.random.Generator, values: Array, shape: tuple[int, ...], entry: Tensor) -> None:
    for kind, value in (("neginf", -math.inf), ("posinf", math.inf), ("nan", math.nan)):
        _scatter(generator, values, shape, nonfinite_counts(entry).get(kind, 0), value)


def _scatter(generator: np.random.Generator, values: Array, shape: tuple[int, ...], count: int, value: float) -> None:
    """Write `value` in `count` places, the first column last, so that a mask leaves each row something."""
    if count:
        places = generator.permutation(values.size)
        values[places[np.argsort(places % (shape[-1] if shape else 1) == 0, kind="stable")][:count]] = value


def _distinct(indices: Array) -> Array:
    """Indices of the same range that do not repeat along any axis that the range can fill."""
    low, high = int(indices.min()), int(indices.max())
    return np.asarray(low + sum(np.indices(indices.shape, sparse=True)) % (high - low + 1), indices.dtype)


def _positive_definite(matrices: Array) -> Array:
    wide = matrices.astype(np.float64)
    return (wide @ wide.swapaxes(-1, -2) / wide.shape[-1] + np.eye(wide.shape[-1])).astype(matrices.dtype)


def _causal(mask: Array, marks_visible: bool) -> Array:
    """An attention mask that hides no row entirely, and is the triangle that fused kernels expect."""
    rows, columns = mask.shape[-2:]
    visible = np.tri(rows, columns, max(columns - rows, 0), dtype=bool)
    return np.broadcast_to(visible if marks_visible else ~visible, mask.shape).astype(mask.dtype)
