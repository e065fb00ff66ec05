"""The form of an attention that is written out: a product, a softmax and another product."""

from msprobe_core.compare.attention.dataflow import arguments, maker, number, scaled
from msprobe_core.compare.attention.form import Attention, AttentionOperand, Term
from msprobe_core.compare.pair.run import INPUTS, Side
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.numerics.masks import FILL
from msprobe_core.ops.traits import Trait

_PRODUCTS = ("matmul", "baddbmm", "einsum")
_PASSING = ("reshape", "to", "contiguous", "clone", "squeeze", "unsqueeze", "dropout", "identity", "nantonum")
_MOST_STEPS = 20


def written_attention(side: Side, call: Call) -> Attention | None:
    """None unless the call multiplies the softmax of a product by a tensor."""
    if side.op(call) not in _PRODUCTS or len(factors := call.tensors(*INPUTS)) != 2:
        return None
    softmax = _softmax_behind(side, factors[0])
    is_swapped = softmax is None and side.op(call) == "einsum"
    if is_swapped:
        softmax = _softmax_behind(side, factors[1])
    if softmax is None:
        return None
    scores = softmax.tensors(*INPUTS)[0]
    found, operands = _scores(side, scores, _MOST_STEPS), _operands(side, call, False, is_swapped)
    axis = side.vocabulary.settings(softmax).get("dim", ("", -1))[1]
    axis = axis[0] if isinstance(axis, list) else axis
    if (
        found is None
        or operands is None
        or not isinstance(axis, int)
        or axis % len(scores.shape) < len(scores.shape) - 2
    ):
        return None
    found.is_over_keys = axis % len(scores.shape) == len(scores.shape) - 1
    found.values, found.result = operands
    found.calls.append(softmax)
    return found if found.values.shape[-2] == found.keys.shape[-2] else None


def _softmax_behind(side: Side, leaf: Leaf) -> Call | None:
    call = maker(side, leaf)
    while call is not None and side.op(call) in (*_PASSING, "maskedfill"):
        call = maker(side, call.tensors(*INPUTS)[0])
    return call if call is not None and side.op(call) == "softmax" else None


def _scores(side: Side, leaf: Leaf, steps: int) -> Attention | None:
    """What the ops up to this tensor amount to. None if one of them is no part of the form."""
    call = maker(side, leaf)
    if call is None or not steps:
        return None
    if side.op(call) in _PRODUCTS:
        return _product(side, call)
    candidates = [given for given in call.tensors(*INPUTS) if given.size == leaf.size and given.is_float]
    for earlier in candidates:
        if (found := _scores(side, earlier, steps - 1)) is not None:
            found.calls.append(call)
            return found if _apply(found, call, earlier) else None
    return None


def _product(side: Side, call: Call) -> Attention | None:
    operands = _operands(side, call, is_of_scores=True)
    if operands is None and side.op(call) == "einsum":
        operands = _operands(side, call, is_of_scores=True, is_swapped=True)
    if operands is None:
        return None
    found = Attention(side, call, *operands, calls=[call])
    if side.op(call) == "baddbmm":
        settings = {name: value for name, (_, value) in side.vocabulary.settings(call).items()}
        found.scale, found.scaling = settings.get("alpha", 1.0), call
        if beta := settings.get("beta", 1.0):
            found.terms.append(Term("added", call.tensors(*INPUTS)[0], (*call.tensors("output")[0].shape,), beta))
    return found


def _apply(found: Attention, call: Call, scores: Leaf) -> bool:
    """Add to the form what the call does to the scores. False if the form has no place for that."""
    side, given = found.side, arguments(call)
    op, shape = side.op(call), tuple(scores.shape)
    others = [leaf for leaf in given if leaf is not scores]
    if (scaling := scaled(side, call)) and scaling[0] is scores:
        _scale(found, call, scaling[1])
    elif op == "tanh" and found.cap is None:
        found.cap, found.capping = 1.0, call
    elif op in ("add", "sub") and others:
        if others[0].is_tensor and others[0].shape[-1:] not in ([], [1]):  # a softmax ignores what a whole row shares
            found.terms.append(Term("added", others[0], shape, 1.0 if op == "add" else -1.0))
    elif op in ("maskedfill", "where", "select") and len(others) > 1 and (fill := number(others[1])) is not None:
        is_kept = op != "maskedfill" and given.index(scores) < given.index(others[1])
        found.terms.append(Term("shows" if is_kept else "hides", others[0], shape, fill))
    elif op in ("max", "maximum", "clamp", "clampmin") and len(others) == 1:
        return (number(others[0]) or 0.0) <= FILL
    else:
        return op in _PASSING or Trait.CAST in side.traits(call)
    return True


def _scale(found: Attention, call: Call, factor: float) -> None:
    """c·tanh(x / c) has the slope 1, so a cap leaves the scale as it was."""
    found.scale *= factor
    found.terms = [term._replace(factor=term.factor * factor) for term in found.terms]
    if found.cap is not None:
        found.cap *= factor
    elif found.scaling is None or found.scaling is found.product:
        found.scaling = call


def _operands(
    side: Side, call: Call, is_of_scores: bool, is_swapped: bool = False
) -> tuple[AttentionOperand, AttentionOperand] | None:
    """The queries and the keys of the first product, or the values and the result of the second.

    `is_swapped` says that an einsum takes its factors in the other order.
    """
    factors = call.tensors(*INPUTS)[-2:]
    leaves = [*(factors[::-1] if is_swapped else factors), *call.tensors("output")]
    if len(leaves) != 3 or min(len(leaf.shape) for leaf in leaves) < 2:
        return None
    orders = (
        _einsum_orders(call, is_of_scores, is_swapped)
        if side.op(call) == "einsum"
        else _matmul_orders(side, call, leaves)
    )
    if orders is None or any(len(order) != len(leaf.shape) for order, leaf in zip(orders, leaves)):
        return None
    leading = tuple(leaves[2].shape[axis] for axis in orders[2][:-2])
    left, right, result = (
        AttentionOperand(leaf, (*leaf.shape,), (*order,), leading) for leaf, order in zip(leaves, orders)
    )
    return (left, right._replace(axes=_turned(right.axes))) if is_of_scores else (right, result)


def _matmul_orders(side: Side, call: Call, leaves: list[Leaf]) -> list[tuple[int, ...]]:
    """For both factors and the result: the order of axes in which the call is a plain product of matrices."""
    settings = side.vocabulary.settings(call)
    turns = [settings.get(name, ("", False))[1] for name in ("transpose_a", "transpose_b")]
    orders = [tuple(range(len(leaf.shape))) for leaf in leaves]
    return [_turned(order) if is_turned else order for order, is_turned in zip(orders, [*turns, False])]


def _einsum_orders(call: Call, is_of_scores: bool, is_swapped: bool) -> list[tuple[int, ...]] | None:
    """The same for an equation whose scores end in the query and the key, and whose tensors share all other axes."""
    equation = str(call.settings.get("subscripts") or arguments(call)[0].value).replace(" ", "").replace("->", ",")
    if equation.count(",") != 2:
        return None
    spare = "ABCDEF"[: len(call.tensors("output")[0].shape) - len(equation.split(",")[2].replace(".", ""))]
    left, right, result = equation.replace("...", spare).split(",")
    if is_swapped:
        left, right = right, left
    scores = result if is_of_scores else left
    leading, query, key, feature = scores[:-2], scores[-2:-1], scores[-1:], "".join(set(right) - set(scores))
    wanted = (
        [query + feature, feature + key, query + key] if is_of_scores else [query + key, key + feature, query + feature]
    )
    pairs = [(labels, leading + matrix) for labels, matrix in zip((left, right, result), wanted)]
    if any(sorted(labels) != sorted(order) for labels, order in pairs):
        return None
    return [tuple(map(labels.index, order)) for labels, order in pairs]


def _turned(axes: tuple[int, ...]) -> tuple[int, ...]:
    return (*axes[:-2], axes[-1], axes[-2])
