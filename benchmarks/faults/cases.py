"""The pairs of runs: healthy ones, and those with a planted fault."""

from typing import NamedTuple

from benchmarks.faults.training import Run


class Case(NamedTuple):
    model: str
    target: str
    """What the target run changes, in words that the models know."""
    module: str | None = None
    """The module to blame, with `|` between equally right answers; None for a healthy pair."""
    both: str = ""
    """What both runs change."""
    steps: int = 1

    def __str__(self):
        return f"{self.model}: {self.target or 'rerun'}" + f" (both: {self.both})" * bool(self.both)

    def runs(self, seed=0):
        """The target run and the golden one."""
        both = frozenset(self.both.split())
        return tuple(Run(self.model, changes, self.steps, seed) for changes in (both | set(self.target.split()), both))


HEALTHY = [
    Case("decoder", "", steps=2),
    Case("decoder", "bfloat16"),
    Case("decoder", "autocast", both="adam", steps=3),
    Case("decoder", "float16 loss_scaling"),
    Case("decoder", "float64"),
    Case("decoder", "sdpa fused_norm", both="adam", steps=3),
    Case("decoder", "sdpa fused_norm", both="bfloat16"),
    Case("decoder", "scale_first key_first commuted finfo_mask logging"),
    Case("decoder", "scale_first key_first commuted finfo_mask logging bfloat16"),
    Case("decoder", "checkpoint wrapped"),
    Case("decoder", "reentrant_checkpoint"),
    Case("decoder", "warm_up"),
    Case("decoder", "bfloat16", both="scratch accumulate"),
    Case("encoder", "key_first identity foreach", both="adam", steps=3),
    Case("encoder", "bfloat16", both="adam", steps=2),
    Case("encoder", "mindspore", steps=2),
    Case("cnn", "channels_last inplace", steps=3),
    Case("cnn", "autocast", steps=2),
    Case("cnn", "bfloat16"),
    Case("cnn", "mindspore", steps=2),
    Case("moe", "bfloat16"),
    Case("moe", "sdpa", steps=2),
    Case("decoder", "autocast", both="two_ranks", steps=2),
    Case("distilgpt2", "bfloat16"),
    Case("distilgpt2", "sdpa"),
    Case("distilgpt2", "autocast sdpa"),
    Case("smollm2", "bfloat16 sdpa"),
    Case("smollm2", "sdpa"),
]

FAULTS = [
    Case("decoder", "rope_under_autocast autocast", "rotary"),
    Case("decoder", "rope_under_autocast", "rotary", both="autocast"),
    Case("decoder", "cast_everything", "rotary"),
    Case("smollm2", "cast_everything", "model.rotary_emb", both="bfloat16"),
    Case("decoder", "concatenated:layers.1.attn.qkv.weight", "layers.1.attn.qkv"),
    Case("decoder", "concatenated:layers.3.attn.qkv.weight bfloat16", "layers.3.attn.qkv"),
    Case("decoder", "default_eps@2", "layers.2.norm2"),
    Case("encoder", "default_eps@1 bfloat16", "layers.1.norm2"),
    Case("encoder", "tanh_gelu@2", "layers.2.act"),
    Case("distilgpt2", "exact_gelu:transformer.h.3.mlp", "transformer.h.3.mlp.act"),
    Case("cnn", "momentum@1", "stages.1.bn", steps=2),
    Case("cnn", "mindspore momentum@2", "levels.2.scale", steps=2),
    Case("decoder", "not_rescaled", "", both="accumulate"),
    Case("encoder", "not_rescaled bfloat16", "", both="accumulate"),
    Case("decoder", "skipped_all_reduce:layers.2.mlp.up.weight", "layers.2.mlp.up", both="two_ranks", steps=2),
    Case("decoder", "no_scale@1 on_rank_1", "layers.1.attn", both="two_ranks"),
    Case("encoder", "lost_in_place@2", "layers.2.attn"),
    Case("encoder", "lost_in_place@1", "layers.1.attn", both="bfloat16"),
    Case("smollm2", "corrupted:model.layers.6.mlp.down_proj.weight bfloat16", "model.layers.6.mlp.down_proj"),
    Case("distilgpt2", "corrupted:transformer.h.4.attn.c_proj.weight", "transformer.h.4.attn.c_proj"),
    Case("decoder", "softmax_axis@1", "layers.1.attn"),
    Case("decoder", "softmax_axis@3 bfloat16", "layers.3.attn"),
    Case("decoder", "mask_off_by_one@2 bfloat16", "layers.2.attn"),
    Case("decoder", "mask_off_by_one@0 finfo_mask", "layers.0.attn"),
    Case("decoder", "scale_by_width@2 autocast", "layers.2.attn"),
    Case("decoder", "no_scale@3", "layers.3.attn", both="bfloat16"),
    Case("decoder", "rope_interleaved@1 sdpa", "layers.1.attn"),
    Case("decoder", "heads_not_merged@2 sdpa bfloat16", "layers.2.attn"),
    Case("decoder", "gate_and_up_swapped@1", "layers.1.mlp"),
    Case("decoder", "gate_and_up_swapped@2 bfloat16", "layers.2.mlp"),
    Case("decoder", "no_residual@2 bfloat16", "layers.2"),
    Case("decoder", "residual_after_norm@1", "layers.1"),
    Case("decoder", "stray_cast@2", "layers.2.mlp"),
    Case("decoder", "two_percent@1", "layers.1.mlp", both="bfloat16"),
    Case("decoder", "nan@1", "layers.1.mlp"),
    Case("decoder", "no_bias@2", "layers.2.attn.out"),
    Case("decoder", "rope_base", "rotary"),
    Case("decoder", "positions_from_one", ""),
    Case("decoder", "wrong_backward@1", "layers.1.mlp"),
    Case("decoder", "wrong_backward@2 bfloat16", "layers.2.mlp"),
    Case("decoder", "detached_value@2", "layers.2.attn"),
    Case("decoder", "doubled_gradient@1 checkpoint", "layers.1.mlp"),
    Case("encoder", "frozen:layers.1.fc1", "layers.1.fc1"),
    Case("encoder", "not_optimised:layers.2.fc2.weight autocast", "layers.2.fc2", both="adam", steps=2),
    Case("decoder", "double_rate sdpa", "embed|", both="adam", steps=2),
    Case("cnn", "sgd_momentum", "stem|", steps=3),
    Case("encoder", "label_smoothing", ""),
    Case("encoder", "other_data", ""),
    Case("encoder", "no_padding_mask@1", "layers.1.attn"),
    Case("encoder", "relu@2 bfloat16", "layers.2.act"),
    Case("encoder", "extra_tanh@1", "layers.1.extra"),
    Case("encoder", "dropout@3", "layers.3.drop"),
    Case("encoder", "transposed:layers.2.attn.k.weight", "layers.2.attn.k"),
    Case("encoder", "reversed:layers.0.fc1.weight key_first", "layers.0.fc1"),
    Case("cnn", "slope@1 bfloat16", "stages.1.act"),
    Case("cnn", "reflect_padding@2", "stages.2.conv"),
    Case("cnn", "average_pool@0", "stages.0.pool"),
    Case("cnn", "eval:stages.1.bn autocast", "stages.1.bn"),
    Case("moe", "not_renormalised@1", "layers.1.mlp"),
    Case("moe", "worst_experts@2", "layers.2.mlp"),
    Case("moe", "transposed:layers.0.attn.out.weight bfloat16", "layers.0.attn.out"),
    Case("moe", "corrupted:layers.3.mlp.experts.2.up.weight bfloat16", "layers.3.mlp.experts.2.up"),
    Case("encoder", "mindspore default_eps@1", "units.1.ln_b"),
    Case("encoder", "mindspore tanh_gelu@2", "units.2.nonlinearity"),
    Case("encoder", "mindspore softmax_axis@3", "units.3.mixer"),
    Case("encoder", "mindspore transposed:units.1.mixer.to_value.weight", "units.1.mixer.to_value"),
    Case("cnn", "mindspore same_padding", "entry"),
    Case("cnn", "mindspore no_bias", "entry"),
    Case("cnn", "mindspore pool_stride@1", "levels.1.shrink"),
    Case("cnn", "mindspore slope@0", "levels.0.bend"),
    Case("distilgpt2", "set:transformer.h.2.ln_2.eps=1e-6 bfloat16", "transformer.h.2.ln_2"),
    Case("smollm2", "set:model.layers.4.self_attn.scaling=0.25 bfloat16", "model.layers.4.self_attn"),
    Case("distilgpt2", "last_row_lost:transformer.h.4.mlp.c_fc", "transformer.h.4.mlp.c_fc", both="bfloat16"),
    Case("smollm2", "last_row_lost:model.layers.5.self_attn.v_proj sdpa", "model.layers.5.self_attn.v_proj"),
]
