"""The faults that are planted in vLLM, and the module or rule that the first cause must have."""

from typing import NamedTuple

MODELS = ("llama-float32", "llama-bfloat16", "qwen3-float32", "qwen3-bfloat16")
HEALTHY = "healthy"


class Expected(NamedTuple):
    modules: tuple[str, ...] = ()
    rule: str = ""


_ATTENTION = "model.layers.1.self_attn", "model.layers.1.self_attn.attn"
FAULTS = {
    "norm": Expected(("model.layers.1.post_attention_layernorm",)),
    "final_norm": Expected(("model.norm",)),
    "attention_scale": Expected(_ATTENTION),
    "rotary_base": Expected(("model.layers.0.self_attn", "model.layers.0.self_attn.rotary_emb")),
    "activation": Expected(("model.layers.1.mlp", "model.layers.1.mlp.act_fn")),
    "norm_weight": Expected(("model.layers.1.input_layernorm",)),
    "packed_weight": Expected(("model.layers.0.mlp.down_proj",)),
    "cache": Expected(_ATTENTION, "cache"),
    "head": Expected(("logits_processor",)),
    "sampler": Expected(rule="temperature"),
}


def miss(fault, result):
    """Why the verdict is wrong for the case; empty if it is right."""
    if not result.causes:
        is_right = fault == HEALTHY and result.verdict == "close" and "log_probs" in result.details.results
        return "" if is_right else f"{result.verdict}: {result.details.notes}"
    first, expected = result.causes[0], FAULTS.get(fault)
    if expected and expected.rule in ("", first.rule) and (first.module in expected.modules or not expected.modules):
        return ""
    return f"{first.rule} in {first.module or 'the root'}: {first.message}"
