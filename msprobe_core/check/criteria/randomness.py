"""Judge random ops, whose results no reference can repeat, by what must hold for any draw."""

import math

import numpy as np
from msgspec.structs import replace

from msprobe_core.check.calls.arguments import Arguments, TensorSlot, decode
from msprobe_core.check.calls.cases import RecordedCall
from msprobe_core.dump.records import Plain, Record
from msprobe_core.numerics.dtypes import Array
from msprobe_core.ops.names import kernel_name

# Each statistical test fails a correct kernel about once in a billion calls.
_LOG_ODDS = math.log(2e9)
_LARGEST_SAMPLE = 1 << 20
# By op with dropout inside it: the argument's position, its name, and the value that turns it off.
_INNER_DROPOUT = {
    "scaled_dot_product_attention": (4, "dropout_p", 0.0),
    "multi_head_attention_forward": (10, "dropout_p", 0.0),
    "npu_fusion_attention": (9, "keep_prob", 1.0),
    "npu_fusion_attention_grad": (99, "keep_prob", 1.0),
    "flash_attention_score": (11, "keep_prob", 1.0),
}


def has_inner_dropout(op: str, arguments: Arguments) -> bool:
    if op not in _INNER_DROPOUT or (
        op == "multi_head_attention_forward" and not arguments.get(13, "training", default=1)
    ):
        return False
    position, name, off = _INNER_DROPOUT[op]
    return bool(arguments.get(position, name, default=off) != off)


def without_inner_dropout(case: RecordedCall) -> Record:
    """The forward record, with the dropout inside the op turned off."""
    if not has_inner_dropout(case.op, decode(case)):
        return case.forward
    position, name, off = _INNER_DROPOUT[case.op]
    args, value = case.forward.input_args or (), Plain("float", off)
    if position < len(args):
        return replace(case.forward, input_args=(*args[:position], value, *args[position + 1 :]))
    return replace(case.forward, input_kwargs={**(case.forward.input_kwargs or {}), name: value})


def dropout_rate(op: str, arguments: Arguments) -> float | None:
    """The share that a dropout call drops; None for any other op."""
    if kernel_name(op) not in ("dropout", "dropout1d", "dropout2d", "dropout3d", "nativedropout", "dropoutext"):
        return None
    rate = arguments.get(1, "p", default=0.5)
    if not isinstance(arguments.get(0), TensorSlot) or not isinstance(rate, int | float):
        return None
    return float(rate) if arguments.get(2, "training", "train", default=True) else 0.0


def dropout_factors(rate: float, output: Array, gradient: Array | None) -> Array:
    """What a dropout multiplied each element by. Where its input was zero, only the gradient shows that."""
    kept = (output != 0) if gradient is None else (output != 0) | (gradient != 0)
    return kept / (1 - rate) if 0 < rate < 1 else np.full(output.shape, 1 - rate)


def dropout_objection(op: str, rate: float, given: Array, output: Array) -> str:
    """Whether the share of dropped elements, or of dropped channels, fits the rate: in all, and in each row."""
    visible, kept = given != 0, output != 0
    if spatial := int(op.strip("_")[-2]) if op.strip("_").endswith("d") else 0:
        axes = tuple(range(max(given.ndim - spatial, 0), given.ndim))
        visible, kept = visible.any(axes), kept.any(axes)
    draws, drops = np.atleast_1d(visible).sum(-1).ravel(), np.atleast_1d(visible & ~kept).sum(-1).ravel()
    draws, drops = np.append(draws.sum(), draws), np.append(drops.sum(), drops)
    odds = _LOG_ODDS + math.log(draws.size)
    allowed = np.sqrt(2 * odds * draws * rate * (1 - rate)) + 2 * odds / 3  # Bernstein's inequality
    for at in np.flatnonzero(np.abs(drops - draws * rate) > allowed)[:1]:
        return f"drops {drops[at] / draws[at]:.1%} of {f'row {at - 1}' if at else 'its input'}, and p is {rate:g}"
    return ""


def sample_objection(tested: Array, reference: Array) -> str:
    """Whether two samples could come from one distribution, by the Kolmogorov-Smirnov test."""
    step = -(-tested.size // _LARGEST_SAMPLE)
    ours, theirs = (
        np.sort(sample.reshape(-1)[::step].astype(tested.dtype).real.astype(np.float64))
        for sample in (tested, reference)
    )
    if not np.isfinite(ours).all() and np.isfinite(theirs).all():
        return "holds NaN or Inf"
    both = np.concatenate([ours, theirs])
    distance = np.abs(np.searchsorted(ours, both, "right") - np.searchsorted(theirs, both, "right")).max() / ours.size
    # Generators of 16-bit floats differ in how they round, which moves up to one step of the distribution.
    allowed = math.sqrt(_LOG_ODDS / ours.size) + (2**-7 if tested.itemsize == 2 else 0)
    return f"is not distributed as the reference (distance {distance:.2g})" if distance > allowed else ""
