"""Find each attention of a run."""

import math

from msprobe_core.compare.attention.dataflow import lineage, scaled
from msprobe_core.compare.attention.form import Attention
from msprobe_core.compare.attention.fused import fused_attention
from msprobe_core.compare.attention.written import written_attention
from msprobe_core.compare.pair.run import INPUTS, Side, value_of
from msprobe_core.dump.records import Leaf
from msprobe_core.ops.traits import Trait

_JOINING_OPS = 12


def attentions(side: Side) -> list[Attention]:
    """In the order of the run."""
    found = []
    ops = [call for call in side.calls if call.kind == "api" and not call.raised]
    for place, call in enumerate(ops):
        attention = fused_attention(side, call) or written_attention(side, call)
        if attention is None or not (attention.queries.leaf.size and attention.keys.leaf.size):
            continue
        _add_earlier_scales(attention)
        last = attention.result.leaf
        for later in ops[place + 1 : place + _JOINING_OPS]:
            if Trait.REARRANGING not in side.traits(later) or not attention.is_within(later.module):
                break
            if value_of(last) in map(value_of, later.tensors(*INPUTS)) and later.leaves[-1].size == last.size:
                last = attention.joined = later.leaves[-1]
        attention.batch = _batch(attention)
        found.append(attention)
    return found


def leaves_of(attention: Attention) -> list[Leaf]:
    """The tensors whose values the rules can use."""
    forms = [leaf for operand in attention.operands.values() for leaf in lineage(attention.side, operand.leaf)]
    results = [attention.result.leaf, attention.joined] if attention.joined else []
    return [*forms, *(term.leaf for term in attention.terms), *results]


def _add_earlier_scales(attention: Attention) -> None:
    """The queries or the keys may be scaled before their product."""
    for operand in (attention.queries, attention.keys):
        for leaf in lineage(attention.side, operand.leaf)[1:]:
            if (scaling := scaled(attention.side, leaf.call)) and scaling[1] > 0:
                attention.scale *= scaling[1]
                attention.earlier_scale *= scaling[1]
                attention.scaling = leaf.call


def _batch(attention: Attention) -> int:
    """Where batch and heads share one axis, the width of the joined result tells the number of heads."""
    *leading, _, size = attention.result.shape
    if len(leading) > 1 or attention.joined is None:
        return math.prod(leading[:1])
    heads = max(attention.joined.shape[-1] // size, 1)
    return math.prod(leading) // math.gcd(math.prod(leading), heads)
