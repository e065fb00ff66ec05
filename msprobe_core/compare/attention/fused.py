"""The form of PyTorch's, torch_npu's and MindSpore's fused attention."""

import math
from typing import Any

from msprobe_core.compare.attention.dataflow import arguments
from msprobe_core.compare.attention.form import Attention, AttentionOperand, Band, Term
from msprobe_core.compare.pair.run import Side
from msprobe_core.dump.records import Call, Leaf

# The arguments in their order, for dumps that do not name them.
_SIGNATURES = {
    "scaleddotproductattention": "query key value attn_mask dropout_p is_causal scale",
    "npufusionattention": "query key value head_num input_layout pse padding_mask atten_mask scale keep_prob"
    " pre_tockens next_tockens",
    "flashattentionscore": "query key value",
}
_SPELLINGS = {
    "pse": "real_shift",
    "atten_mask": "attn_mask",
    "scalar_value": "scale",
    "scale_value": "scale",
    "pre_tockens": "pre_tokens",
    "next_tockens": "next_tokens",
}


def fused_attention(side: Side, call: Call) -> Attention | None:
    """None for another op, and for packed sequences or a sparse mode that is no band."""
    op = side.op(call)
    if op not in _SIGNATURES or not call.tensors("output"):
        return None
    given = {**call.defaults, **call.settings}
    names = {f"input.{place}": name for place, name in enumerate(_SIGNATURES[op].split())}
    for leaf in arguments(call):
        given[names.get(leaf.label, leaf.label)] = leaf if leaf.is_tensor else leaf.value
    given = {_SPELLINGS.get(name, name): value for name, value in given.items()}
    return _of_pytorch(side, call, given) if op == "scaleddotproductattention" else _of_ascend(side, call, given)


def _of_pytorch(side: Side, call: Call, given: dict[str, Any]) -> Attention:
    leaves = given["query"], given["key"], given["value"], call.tensors("output")[0]
    found = _attention(
        side, call, [AttentionOperand(leaf, (*leaf.shape,), (*range(len(leaf.shape)),)) for leaf in leaves]
    )
    found.scale = found.queries.shape[-1] ** -0.5 if given.get("scale") is None else given["scale"]
    if given.get("is_causal"):
        found.band = Band(ahead=0)
    if mask := given.get("attn_mask"):
        scores = (*found.queries.shape[:-1], found.keys.shape[-2])
        found.terms.append(Term("added", mask, scores) if mask.is_float else Term("shows", mask, scores, -math.inf))
    return found


def _of_ascend(side: Side, call: Call, given: dict[str, Any]) -> Attention | None:
    layout, mask = str(given.get("input_layout", "BSH")).upper(), given.get("attn_mask")
    mode = given.get("sparse_mode", 0) if mask else 0  # the kernel ignores it without a mask
    if layout not in ("BSH", "SBH", "BSND", "BNSD") or mode > 4 or "head_num" not in given:
        return None
    outputs = call.tensors("output")
    result = outputs[0 if side.op(call) == "npufusionattention" else -1]
    size = given["query"].shape[-1] // given["head_num"]
    operands = [_laid_out(leaf, layout, size) for leaf in (given["query"], given["key"], given["value"], result)]
    found = _attention(side, call, operands)
    found.scale = given.get("scale", 1.0)
    scores = (*found.queries.shape[:-1], found.keys.shape[-2])
    if bias := given.get("real_shift"):
        found.terms.append(Term("added", bias, scores, found.scale))
    earlier = scores[-1] - scores[-2]  # keys before the first query; modes 3 and 4 count from the last query
    if mode == 4:
        found.band = Band(given.get("pre_tokens", math.inf) - earlier, given.get("next_tokens", math.inf) + earlier)
    elif mode >= 2:
        found.band = Band(ahead=0 if mode == 2 else earlier)
    elif mask:
        found.terms.append(Term("hides", mask, scores, -math.inf))
    return found


def _laid_out(leaf: Leaf, layout: str, size: int) -> AttentionOperand:
    view = (*leaf.shape[:2], leaf.shape[2] // size, size) if layout.endswith("H") else tuple(leaf.shape)
    return AttentionOperand(leaf, view, tuple(map(layout.replace("H", "ND").index, "BNSD")))


def _attention(side: Side, call: Call, operands: list[AttentionOperand]) -> Attention:
    found = Attention(side, call, operands[0], operands[1], scaling=call, calls=[call])
    found.values, found.result = operands[2:]
    return found
