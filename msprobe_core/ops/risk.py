"""The calls that each `risk_level` selects.

These go by exact spelling, as in mindstudio-probe: `clamp` is of low risk, and `clamp_` and `Reshape` are not.
"""

import re

_LOW_RISK = re.compile(
    r"(un)?squeeze|(reshape|view|expand|type|align)(_as)?|(un)?flatten|repeat(_interleave)?|tile|transpose|permute"
    r"|move(axis|dim)|swap(axes|dims)|(unsafe_)?(chunk|split(_with_sizes)?)|(tensor_|[hvd])split|unbind"
    r"|([hvd]|column_|row_)?stack|cat|concat(enate)?|align_to|atleast_[123]d|ravel|clamp|unfold|to|c?float|double"
    r"|int|long|half|bfloat16|byte|char|bool|numpy|(empty|zeros|ones|full)(_like)?|arange|(lin|log)space|eye|identity"
    r"|diag(flat|_embed)?|tri[ul](_indices)?|clone|__bool__|stride"
)
_CORE = re.compile(r"matmul|mm$|linear|einsum|conv|norm|embedding|attention|fused|^npu_")
_CORE_PREFIXES = ("NPU", "MindSpeed", "Distributed", "MintDistributed")


def is_selected(risk_level: str, prefix: str, op: str) -> bool:
    if risk_level == "CORE":
        return prefix in _CORE_PREFIXES or bool(_CORE.search(op.lower()))
    return risk_level == "ALL" or not _LOW_RISK.fullmatch(op)
