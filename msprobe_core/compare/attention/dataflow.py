"""Follow a tensor back through the ops of one run."""

from msprobe_core.compare.pair.run import INPUTS, Side, value_of
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.ops.traits import Trait

_MOST_CALLS = 64


def maker(side: Side, leaf: Leaf) -> Call | None:
    """The op that made it."""
    made = side.producers.get(value_of(leaf))
    return made.call if made is not None and made.call.kind == "api" else None


def arguments(call: Call) -> list[Leaf]:
    return [leaf for leaf in call.leaves if leaf.section in INPUTS]


def number(leaf: Leaf) -> float | None:
    """That of a plain argument, or of a tensor whose elements are all equal."""
    if not leaf.is_tensor:
        return float(leaf.value) if isinstance(leaf.value, int | float) else None
    return leaf.tensor.max if leaf.tensor.max == leaf.tensor.min else None


def scaled(side: Side, call: Call) -> tuple[Leaf, float] | None:
    """The tensor and the factor, if the op multiplies or divides by a number."""
    op, given = side.op(call), arguments(call)[:2]
    if op not in ("mul", "div") or not given:
        return None
    if len(given) == 1:  # a traced program has its constants as settings
        constant = call.settings.get("other")
        if not isinstance(constant, int | float) or not constant:
            return None
        return given[0], constant if op == "mul" else 1 / constant
    for tensor, other in (given, given[::-1]) if op == "mul" else (given,):
        if tensor.is_tensor and (factor := number(other)):
            return tensor, factor if op == "mul" else 1 / factor
    return None


def lineage(side: Side, leaf: Leaf) -> list[Leaf]:
    """The tensor and its earlier forms, back to its projection. Each is the largest input of the op behind the last."""
    forms = [leaf]
    while len(forms) < _MOST_CALLS and (call := maker(side, forms[-1])):
        earlier = max(call.tensors(*INPUTS), key=lambda given: given.size, default=None)
        if earlier is None or side.traits(call) & (Trait.PRODUCTS | Trait.NORMALISING):
            break
        forms.append(earlier)
    return forms


def makers(side: Side, leaves: list[Leaf]) -> list[Call]:
    """The ops that take these tensors and those that made them, nearest first, but for projections."""
    calls = [leaf.call for leaf in leaves]
    waiting = list(leaves)
    while waiting and len(calls) < _MOST_CALLS:
        call = maker(side, waiting.pop(0))
        if call is not None and call not in calls and not _is_projection(side, call):
            calls.append(call)
            waiting += call.tensors(*INPUTS)
    return calls


def _is_projection(side: Side, call: Call) -> bool:
    return Trait.PRODUCTS in side.traits(call) and bool(call.parent and call.parent.tensors("parameters"))
