"""One pure function for each family of ops: the error of its result, from its operands' sizes and errors.

Rounding is noise. It adds in squares, and passes a matrix at that matrix's mean gain.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict.operation import Family, Operand, Operation, Prediction, excess
from msprobe_core.ops.traits import Trait


def moving(operation: Operation) -> Prediction:
    """Each element of the result is one of an operand's. A part of a tensor may hold its worst rows."""
    result, errors = operation.result, []
    for operand in operation.operands:
        error = operand.error
        if operand.size != result.size or operand.rms != result.rms:
            in_a_part = max(error * operand.rms / result.rms, operand.row_error, operand.worst_row)
            whole_error = error * operand.rms * math.sqrt(operand.size / result.size) / result.rms
            error = max(error, min(in_a_part, whole_error))
        errors.append(error)
    return Prediction(max(errors), row_gain=max(_row_cut(operand, result) for operand in operation.operands))


def _row_cut(operand: Operand, result: Operand) -> float:
    """Half of a row, as `chunk` takes, may hold all of that row's error."""
    if operand.size <= result.size or not (operand.shape and result.shape):
        return 1.0
    return math.sqrt(max(1.0, operand.shape[-1] / result.shape[-1]))


def adding(operation: Operation) -> Prediction:
    """Errors stay as large as the terms, however much of the terms cancels."""
    operands, result = operation.operands, operation.result
    # A sum that is larger than all its terms together has scaled them, as `alpha` and an all-reduce do.
    size = min(result.rms, sum(operand.rms for operand in operands)) or result.rms
    error = math.hypot(*(operand.error * operand.rms for operand in operands)) / size
    magnification = excess(c.SIZES_PREDICT * max(operand.rms for operand in operands), result.rms)
    return Prediction(error, magnification, is_elementwise=True, is_sum=True, row_gain=_gain_of_peaks(operation))


def _gain_of_peaks(operation: Operation) -> float:
    """Where two massive activations cancel, their row keeps their errors, and may become the worst."""
    operands, result = operation.operands, operation.result
    left = max(operand.error * operand.crest * operand.rms for operand in operands) / (result.crest * result.rms)
    return max(1.0, left / (max(operand.worst_row for operand in operands) or math.inf))


def multiplying(operation: Operation) -> Prediction:
    """Relative errors add. Where large elements meet small ones, the noise of the rest weighs more."""
    operands, result = operation.operands, operation.result
    if len(operands) == 1:
        return Prediction(operands[0].error, is_elementwise=True)
    if any(operand.shape[-1:] == (1,) != result.shape[-1:] for operand in operands):  # a factor for each row
        return Prediction(math.hypot(*map(_evened_error, operands)))
    natural = math.prod(operand.rms for operand in operands)
    row_gain = max(map(_row_gain, operands))
    return Prediction(_together(operands) * max(1.0, natural / result.rms), is_elementwise=True, row_gain=row_gain)


def dividing(operation: Operation) -> Prediction:
    """By a constant. A divisor that is a tensor may come near zero anywhere."""
    if len(operation.operands) > 1 or operation.operands[0].name != "input":
        return Prediction()
    return Prediction(operation.operands[0].error, is_elementwise=True)


def matrix_product(operation: Operation) -> Prediction:
    """Noise passes at the mean gain. Where the signal passes at a higher one, so may the inherited error."""
    operands, result = operation.operands, operation.result
    if len(operands) < 2:
        return Prediction()
    first, second, _ = factors(operation)
    gain = mean_gain(operation)
    magnification = excess(gain, 1.0)
    if operation.op in ("einsum", "convtranspose2d") or len(operands) > 3:  # their shapes do not give the sums' length
        return Prediction(None, magnification)
    noise = _together((first, second)) * max(gain, c.LEAST_GAIN)
    added = (operand.error * operand.rms / result.rms for operand in operands if operand not in (first, second))
    error = math.hypot(max(noise, first.bias + second.bias), *added)
    return Prediction(error, magnification, row_gain=math.sqrt(_row_gain(first)))


def mean_gain(operation: Operation) -> float:
    """What a product does to a relative error that is noise. Under 1 if the signal passes at a higher gain."""
    first, second, terms = factors(operation)
    return first.rms * second.rms * math.sqrt(terms) / operation.result.rms


def factors(operation: Operation) -> tuple[Operand, Operand, int]:
    """The two factors of a product, and the number of terms in each of its sums."""
    first, second = operation.operands[-2:] if operation.op in ("addmm", "baddbmm") else operation.operands[:2]
    if "conv" in operation.op and len(second.shape) > 2:
        return first, second, math.prod(second.shape[1:])
    return first, second, math.prod(first.shape[-1:])


def normalising(operation: Operation) -> Prediction:
    """Each row keeps its relative error, less its mean, and the weight acts at its mean gain."""
    given, *others = operation.operands
    spread = given.rms if operation.op == "rmsnorm" else _spread(given)
    magnification = excess(c.SIZES_PREDICT * given.rms, spread)
    if operation.op not in ("layernorm", "rmsnorm"):
        noise = math.hypot(max(given.error, given.row_error), _together(others))
        return Prediction(c.CHANNEL_GAIN * noise * magnification, magnification, is_elementwise=True)
    weight = next((operand.rms for operand in others if operand.name == "weight"), operation.result.rms)
    gain = weight / operation.result.rms
    noise = _evened_error(given) * magnification * max(gain, c.LEAST_GAIN)
    row_gain = max((_row_gain(operand) for operand in others if operand.name == "weight"), default=1.0)
    return Prediction(math.hypot(noise, _together(others)), magnification, row_gain=row_gain)


def spreading(operation: Operation) -> Prediction:
    """`std` and `var` subtract the mean, which cancels where it is large beside the spread."""
    given = operation.operands[0]
    return Prediction(None, excess(c.SIZES_PREDICT * given.rms, _spread(given)))


def activation(operation: Operation) -> Prediction:
    """Its slope is about 1 at most, and is that for about the share of the elements that it lets through."""
    given, result = operation.operands[0], operation.result
    magnification = excess(given.rms, 1.0) if operation.op in ("tanh", "sigmoid") else 1.0
    shrinking = max(1.0, given.rms / result.rms)
    error = max(given.error, given.row_error) * math.sqrt(shrinking)
    # The error of one row may lie in just the elements that pass, as in a token with massive activations.
    of_worst_row = min(given.error, given.share_of_worst_row) * shrinking
    return Prediction(max(error, of_worst_row), magnification, is_elementwise=True, row_gain=math.sqrt(shrinking))


def attention(operation: Operation) -> Prediction:
    """The scores' absolute error becomes a relative error of the weights, which average the values."""
    if len(operation.operands) < 3:
        return Prediction()
    queries, keys, values = operation.operands[:3]
    scores = queries.rms * keys.rms
    if len(operation.operands) > 3 and operation.operands[3].error:  # a bias, or a mask in another form
        return Prediction(None, excess(scores, 1.0))
    in_weights = _together((queries, keys)) * max(1.0, math.sqrt(scores), scores / c.SIZES_PREDICT)
    averaging = math.sqrt(max(1.0, values.rms / c.SIZES_PREDICT / operation.result.rms))
    return Prediction(
        math.hypot(in_weights, values.error) * averaging, excess(scores, 1.0), row_gain=c.ATTENTION_ROW_GAIN
    )


def steep(operation: Operation) -> Prediction:
    """exp, softmax, sin and cos turn an absolute error into a relative one."""
    return Prediction(None, excess(operation.operands[0].rms, 1.0))


def logarithm(operation: Operation) -> Prediction:
    """It turns a relative error into an absolute one."""
    return Prediction(None, excess(c.SIZES_PREDICT, operation.result.rms))


def reducing(operation: Operation) -> Prediction:
    """Terms with both signs cancel, and their errors do not."""
    given, result = operation.operands[0], operation.result
    terms = math.sqrt(given.size / result.size)
    natural = given.rms * terms if "sum" in operation.op else given.rms / terms
    return Prediction(None, excess(c.SIZES_PREDICT * natural, result.rms))


def distance(operation: Operation) -> Prediction:
    """A loss subtracts two tensors that training has made alike."""
    actual = math.sqrt(operation.result.rms) if operation.op == "mseloss" else operation.result.rms
    return Prediction(None, excess(c.SIZES_PREDICT * operation.operands[0].rms, actual))


def _evened_error(operand: Operand) -> float:
    """Once its rows have been scaled to one size, a large row no longer hides the errors of the others."""
    return max(operand.error, operand.row_error, operand.share_of_worst_row)


def _row_gain(operand: Operand) -> float:
    """In one row, a large element may meet a factor that is near zero, or a weight that is large."""
    return max(1.0, math.sqrt(operand.crest / c.USUAL_CREST))


def _spread(operand: Operand) -> float:
    return math.sqrt(max(operand.rms**2 - operand.mean**2, 0.0))


def _together(operands: Sequence[Operand]) -> float:
    return math.hypot(*(operand.error for operand in operands))


_BY_NAME: dict[str, Family] = {
    "mul": multiplying,
    "div": dividing,
    "neg": moving,
    "dropout": moving,
    "embedding": moving,
}
_BY_TRAIT: tuple[tuple[Trait, Family], ...] = (
    (Trait.REARRANGING | Trait.CAST, moving),
    (Trait.ADDITIVE, adding),
    (Trait.REDUCING, reducing),
    (Trait.DISTANCES, distance),
    (Trait.NORMALISING, normalising),
    (Trait.CENTRING, spreading),
    (Trait.LOGARITHM, logarithm),
    (Trait.ACTIVATION, activation),
    (Trait.EXPONENTIAL | Trait.PERIODIC, steep),
    (Trait.ATTENTION, attention),
    (Trait.PRODUCTS, matrix_product),
)


@lru_cache(maxsize=4096)
def family_of(op: str, traits: Trait) -> Family | None:
    return _BY_NAME.get(op) or next((family for trait, family in _BY_TRAIT if traits & trait), None)
