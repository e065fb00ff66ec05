"""The reports, and the answers that their authors would have wanted. This imports no framework."""

from typing import NamedTuple

# The relative error that rounding can give the results of these small models.
FLOAT32, FLOAT16, BFLOAT16 = 1e-4, 4e-3, 3e-2


class Case(NamedTuple):
    function: str
    """`module.name` in this package. It takes the run's name and `record`, and returns the run's results."""
    report: str
    modules: list[str]
    """The first cause may name any of these. The empty path is the model itself and the loop around it."""
    reason: str
    """A useful reason says what is wrong, or which operator, setting or tensor to look at."""
    rounding: float = FLOAT32
    framework: str = "pytorch"
    """Of the bug and the twin. The golden run is always PyTorch's."""


_AGREE = "(same|agree|match|identical|equal)"
_EARLIER = "stale|(earlier|previous) (step|call|request)"
_NORMS = [f"model.layers.{index}.{name}_layernorm" for index in (0, 1) for name in ("input", "post_attention")]

_CASES = (
    Case(
        "forward.groups_tiled",
        "https://github.com/huggingface/transformers/pull/37533",
        ["mixers.0"],
        r"repeat|interleav|\border|reorder|permut|rearrang|\btile",
    ),
    Case(
        "forward.routing_weights_unnormalised",
        "https://github.com/pytorch/torchtitan/issues/1448",
        ["model.layers.0.mlp.gate", "model.layers.0.mlp"],
        r"norm_topk|normali[sz]|\bdiv(_|\b|ide|ision)|truediv|\bsum\b|rout(ing|er).(weights|scores)",
    ),
    Case(
        "forward.adapter_scale_wrong",
        "https://github.com/sgl-project/sglang/issues/40835",
        ["base_model.model.model.layers.0.self_attn.q_proj"],
        r"\bscal(e|ed|ing)\b|factor|\bmul|__mul__|alpha|rslora|\b0\.25\b|\b4(\.0)? times",
        BFLOAT16,
    ),
    Case(
        "ports.quick_gelu_replaced",
        "https://github.com/mindspore-lab/mindone/pull/225",
        ["blocks.0.activation"],
        r"gelu|sigmoid",
        framework="mindspore",
    ),
    Case(
        "data.window_one_too_wide",
        "https://github.com/huggingface/transformers/issues/39408",
        ["model.layers.0.self_attn"],
        r"mask|window|\b_*(le|lt)_*\b",
        BFLOAT16,
    ),
    Case(
        "data.packed_documents_leak",
        "https://github.com/huggingface/transformers/pull/46634",
        ["", "model", "model.layers.0", "model.layers.0.self_attn"],
        r"mask|is_causal",
    ),
    Case(
        "data.labels_shifted_twice",
        "https://github.com/huggingface/transformers/pull/37830",
        [""],
        r"label|shift|cross.?entropy|nll_loss|slic(e|ing)|getitem",
    ),
    Case(
        "backward.loss_kernel_reads_one_gradient",
        "https://github.com/NVIDIA/TransformerEngine/pull/2139",
        ["loss"],
        r"cross.?entropy|(grad|backward).*zero|zero.*grad",
    ),
    Case(
        "backward.checkpoint_cuts_gradients",
        "https://github.com/huggingface/transformers/issues/21381",
        ["", "blocks.0", "blocks.1"],
        r"checkpoint|reentrant|requires?.(a )?grad|\bno.(grad|backward)|detach"
        r"|(missing|without|lacks?|never).{0,30}(gradient|backward)"
        r"|(gradient|backward).{0,40}(missing|only in|absent|stops|\bcut|not reach)",
    ),
    Case(
        "backward.accumulation_averages_means",
        "https://github.com/huggingface/transformers/issues/37766",
        [""],
        r"num_items|reduction|denominator|\bdiv(_|\b|ide|ision)|truediv|factor|scaled\b|cross.?entropy|normali[sz]",
    ),
    Case(
        "optimizers.norm_weights_decayed",
        "https://github.com/huggingface/transformers/pull/35927",
        ["", "model.norm", *_NORMS],
        r"decay|param(eter)?.group",
    ),
    Case(
        "optimizers.moments_lost_on_resume",
        "https://github.com/TrenTorch/TrenTorch/pull/187",
        [""],
        r"exp_avg|moment|(optimizer|adam).{0,30}\bstate|\bstate\b.{0,30}(optimizer|adam)|step count|bias.correction",
    ),
    Case(
        "precision.timestep_rounded",
        "https://github.com/modelscope/DiffSynth-Studio/pull/1025",
        ["", "sinusoid"],
        r"bfloat16|bf16|dtype|precision|\bcast|rounded|timestep",
        BFLOAT16,
    ),
    Case(
        "precision.autocast_keeps_old_weights",
        "https://github.com/X-GenGroup/Flow-Factory/pull/186",
        ["", "model.layers.0.self_attn.q_proj"],
        rf"autocast|cache|{_EARLIER}|not updated|linear.*{_AGREE}|{_AGREE}.*linear",
        BFLOAT16,
    ),
    Case(
        "state.running_statistics_updated_twice",
        "https://github.com/pytorch/pytorch/issues/96136",
        ["blocks.0.norm", "blocks.1.norm", "blocks.0", "blocks.1"],
        r"running.(mean|var|stat)|num_batches|recomput|checkpoint|twice|buffer",
    ),
    Case(
        "state.rotary_frequencies_not_reset",
        "https://github.com/huggingface/transformers/pull/46624",
        ["model.rotary_emb"],
        rf"inv_freq|frequenc|max_seq_len|buffer|\bstate\b|{_EARLIER}",
        FLOAT16,
    ),
)
CASES = {case.function.partition(".")[2]: case for case in _CASES}
