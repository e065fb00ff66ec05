"""The pairs of runs, and what the verdict must say of each."""

from typing import NamedTuple

from benchmarks.layouts.runs import Run


class Case(NamedTuple):
    target: str
    golden: str
    rule: str | None = None
    """The rule of the first cause; empty if any will do, and None for a healthy pair."""
    module: str | None = None
    """The first cause's module, or several with `|` between them; None where the fault has no one place."""
    rank: int | None = None
    position: int | None = None
    at_fault: str | None = None
    """Whether `rank` is the only one at fault, or the first of several."""

    @property
    def runs(self):
        return Run(self.target), Run(self.golden)


def against(golden, *cases):
    """The targets are written as what they add to the golden run's program."""
    program = golden.split()[0]
    cases = [(case,) if isinstance(case, str) else case for case in cases]
    return [Case(f"{program} {target}".strip(), golden, *expected) for target, *expected in cases]


def rollout(sampler, scorer, rule=None, position=4):
    sampling = f"rollout {sampler}".strip()
    return Case(sampling, f"{sampling} scores={scorer}", rule, "", 0, position)


HEALTHY = [
    *against(
        "train",
        *("dp=2 ddp", "dp=2 ddp interleaved", "dp=4 ddp shuffled", "dp=2", "shuffled", "dp=2 ddp task=tensor"),
        *("micro=4", "ragged", "dp=2 ddp micro=2", "dp=2 fsdp", "dp=4 fsdp micro=2"),
        *("tp=2", "tp=4", "tp=2 inline", "tp=2 fused", "tp=2 inline fused", "tp=2 checkpoint", "tp=2 dtensor"),
        *("tp=2 sp", "tp=4 sp inline", "tp=2 dtensor sp", "cp=2", "tp=2 dtype=bfloat16"),
        *("pp=2 micro=2", "pp=4 micro=4", "pp=2 micro=2 global_numbers", "pp=2 micro=4 schedule"),
        *("pp=2 micro=2 virtual=2 schedule", "tp=2 dp=2 ddp", "tp=2 pp=2 micro=2 sp", "dp=2 pp=2 micro=2"),
        *("tp=2 dp=2 dtensor fsdp", "tp=2 cp=2", "tp=2 dp=2 pp=2 micro=2 fused"),
    ),
    *against("train prompts", "prompts ragged", "prompts dp=2 ddp micro=2"),
    *against("train clips", "clips tp=2", "clips dp=2 fsdp", "clips pp=2 micro=2"),
    *against("train adam steps=3", "adam steps=3 tp=2", "adam steps=3 dp=2 fsdp"),
    *against("train experts", "experts tp=2", "experts dp=2"),
    *against("train tp=2", "", "tp=4", "dp=2 ddp", "tp=2 dp=2 ddp", "tp=2 dtensor", "tp=2 sp", "pp=2 micro=2"),
    *against("train dp=2 ddp", "", "dp=2 ddp interleaved", "dp=2 fsdp", "dp=4 ddp shuffled"),
    *against("train tp=2 fused", "tp=4 fused", "tp=2"),
    *against("train fused", "tp=2 fused", "tp=2", ""),
    *against("train pp=2 micro=4 schedule", ""),
    *against("serve", "engine", "engine fused", "engine fused tp=2"),
    *against("serve tp=2", "engine tp=2"),
    *against(
        "engine",
        *("served", "served packed prefix", "served forward", "served tp=2", "served tp=2 packed prefix"),
        *("served dtype=bfloat16 prefix", "continuous"),
    ),
    *against("engine model=qwen3", "served model=qwen3 packed"),
    *against("engine one", "served one prefill"),
    *against("engine served", "", "served tp=2"),
    *(rollout("reports", way) for way in ("gather", "entropy", "logsumexp", "index", "rows")),
    *(rollout(sampler, "gather") for sampler in ("", "reports dtype=bfloat16", "by_hand")),
    rollout("reports top_k=5", "gather filters"),
    Case("rollout reports scores=entropy", "rollout reports"),
    *against(
        "generate padded=right",
        *("generated", "generated static", "generated no_cache", "generated samples", "chunks", "chunks step_each"),
        *("padded=left", "padded=left no_positions", "padded=right reversed"),
        *("single", "packed", "packed reversed", "generated model=phi3", "generated dtype=bfloat16"),
    ),
    *against("generate padded=left", "padded=right no_mask"),
    *against("generate single one", "generated one", "chunks=whole step_each one"),
    *against("generate generated", "single", "generated samples", "chunks"),
    *against("generate padded=right model=gpt2", "generated model=gpt2", "padded=left model=gpt2"),
    *against("finetune model=cnn", "model=cnn dp=2", "model=cnn micro=2 autocast"),
    *against("finetune model=bert", "model=bert dp=2", "model=bert micro=2 step_each"),
    *against("finetune model=t5", "model=t5 dp=2"),
    *against("finetune model=mixtral", "model=mixtral dp=2"),
    *against("finetune model=llama", "model=llama packed", "model=llama dp=2 fsdp", "model=llama tp=2"),
    *against("finetune model=gpt2", "model=gpt2 tp=2"),
    *against("finetune model=llama no_update", "model=llama no_update micro=2", "model=llama no_update tp=2"),
    *(Case(f"zero dp=2 stage={stage}", "perceptron") for stage in (1, 2, 3)),
    Case("perceptron_mindspore dp=2", "perceptron"),
    Case("perceptron_mindspore tp=2", "perceptron"),
    *against("megatron_gpt", "tp=2"),
    *against("megatron_gpt gated", "gated tp=2"),
    *against(
        "generate padded=right model=smollm2", "generated model=smollm2", "generated model=smollm2 dtype=bfloat16"
    ),
    *against("generate padded=right model=smollm2 dtype=bfloat16", "generated model=smollm2 dtype=bfloat16"),
]

_ATTENTION = "model.layers.0.self_attn"
FAULTS = [
    *against(
        "train",
        ("tp=2 no_reduction=layers.1.mlp.out", "missing_reduction", "layers.1.mlp.out"),
        ("tp=4 no_reduction=layers.3.attn.out", "missing_reduction", "layers.3.attn.out"),
        ("tp=2 inline no_reduction=layers.2.attn.out", "missing_reduction", "layers.2.attn.out"),
        ("tp=2 no_reduction=embed", "missing_reduction", "embed"),
        ("tp=2 sp no_reduction=layers.0.mlp.out", "", "layers.0.mlp.out"),
        ("tp=2 no_backward_reduction=layers.2.mlp.up", "missing_reduction", "layers.2.mlp.up"),
        ("tp=2 inline no_backward_reduction=layers.1.attn", "missing_reduction", "layers.1.attn"),
        ("tp=2 reduces_twice=layers.2.mlp.out", "doubled_reduction", "layers.2.mlp.out"),
        ("tp=2 inline reduces_twice=layers.0.attn.out", "doubled_reduction", "layers.0.attn"),
        ("tp=2 reduces_gradient=layers.1.attn.out", "doubled_reduction", "layers.1.attn.out"),
        ("tp=2 averages=layers.3.mlp.out", "mean_for_sum", "layers.3.mlp.out"),
        ("tp=2 bias_everywhere=layers.1.attn.out", "bias_on_every_rank", "layers.1.attn.out"),
        ("tp=4 bias_everywhere=layers.3.mlp.out", "bias_on_every_rank", "layers.3.mlp.out"),
        ("tp=2 inline bias_everywhere=layers.2.mlp.out", "bias_on_every_rank", "layers.2.mlp.out"),
        ("tp=2 shards_swapped=layers.1.mlp.up", "shard_order", "layers.1.mlp.up"),
        ("tp=2 shards_swapped=layers.2.attn.out", "shard_order", "layers.2.attn.out"),
        ("tp=4 shards_swapped=embed", "shard_order", "embed"),
        ("tp=2 sp inline gathers_backwards=layers.1.attn", "shard_order", "layers.1.attn"),
        ("tp=2 fused chunks_fused=layers.1.mlp.gate_up", "", "layers.1.mlp.gate_up|layers.1.mlp"),
        ("tp=2 fused splits_backwards=layers.2.attn", "", "layers.2.attn"),
        ("tp=2 unmasked=embed", "", "embed"),
        ("tp=2 scaled=embed", "weight", "embed"),
        ("tp=2 local_softmax", "", ""),
        ("tp=2 scaled_on_rank_1=layers.2.norm1", "replicas_disagree", "layers.2.norm1", 1),
        ("tp=2 scaled_on_rank_1=layers.1.attn.k", "", "layers.1.attn.k", 1),
        ("tp=2 eps_on_rank_1=layers.1.norm2", "", "layers.1.norm2", 1),
        ("tp=2 sp unreduced=layers.2.norm2", "missing_reduction", "layers.2.norm2"),
        ("tp=2 reduced_again=layers.1.norm1", "doubled_reduction", "layers.1.norm1"),
        ("tp=2 dtensor scaled=layers.2.mlp.gate", "", "layers.2.mlp.gate"),
        ("tp=2 dtype=bfloat16 no_reduction=layers.1.mlp.out", "missing_reduction", "layers.1.mlp.out"),
        ("dp=2 scaled_on_rank_1=layers.3.mlp.up", "replicas_disagree", "layers.3.mlp.up", 1),
        ("dp=2 ddp eps_on_rank_1=layers.0.norm2", "", "layers.0.norm2", 1),
        ("dp=2 sums", "sum_for_mean"),
        ("dp=2 fsdp sums", "sum_for_mean"),
        ("micro=4 undivided", "sum_for_mean"),
        ("dp=2 ddp never_syncs", "missing_reduction"),
        ("dp=2 unreduced=layers.1.attn.v", "missing_reduction", "layers.1.attn.v"),
        ("dp=2 ddp same_data", "same_data", None, 1),
        ("tp=2 dp=2 ddp same_data", "same_data", None, 2),
        ("ragged mean_of_means", "mean_of_means"),
        ("micro=2 zeroes_each", ""),
        ("dp=4 fsdp scaled=layers.0.attn.out", "", "layers.0.attn.out"),
        ("pp=2 micro=2 scaled=layers.3.mlp.up", "", "layers.3.mlp.up", 1),
        ("pp=2 micro=2 returns_backwards", "", ""),
        ("pp=2 micro=4 schedule divides_twice", "mean_for_sum"),
        ("pp=2 micro=2 virtual=2 schedule scaled=layers.2.attn.v", "", "layers.2.attn.v", 0),
        ("tp=2 pp=2 micro=2 no_reduction=layers.3.attn.out", "missing_reduction", "layers.3.attn.out", 2),
        ("dp=2 ddp rate=1", "optimizer_setting", None, 1, None, "this rank"),
        ("dp=2 ddp rate=all", "optimizer_setting", None, 0, None, "all of these"),
        ("tp=2 rate=1", "optimizer_setting", None, 1, None, "this rank"),
        ("dp=2 ddp weighted=1", "loss_weight", "", 1, None, "this rank"),
        ("dp=2 ddp smoothed=1", "other_loss", "", 1, None, "this rank"),
        ("dp=2 ddp smoothed=all", "other_loss", "", 0, None, "all of these"),
        ("tp=2 inline output_on_rank_1=layers.1.mlp.out", "", "layers.1.mlp.out", 1, None, "this rank"),
        ("tp=2 scaled=layers.2.norm1", "", "layers.2.norm1", 0, None, "all of these"),
        ("tp=2 scaled_on_rank_1=layers.1.mlp.out", "", "layers.1.mlp.out", 1, None, "this rank"),
        ("cp=2 local_positions", "position_offset", "rotary"),
    ),
    *against("finetune model=cnn", ("model=cnn dp=2 scaled=4", "", "module.4", 1)),
    *against("finetune model=bert", ("model=bert dp=2 scaled=bert.pooler", "", "module.bert.pooler", 1)),
    *against("finetune model=t5", ("model=t5 dp=2 scaled=decoder.block.0", "", "module.decoder.block.0", 1)),
    *against("finetune model=llama", ("model=llama micro=2 mean_of_means", "mean_of_means")),
    *against("finetune model=llama no_update", ("model=llama no_update micro=2 mean_of_means", "mean_of_means")),
    *against(
        "finetune model=gpt2",
        ("model=gpt2 tp=2 chunks_fused", "", "transformer.h.0.attn|transformer.h.0.attn.c_attn"),
    ),
    Case("perceptron_mindspore dp=2 sums", "perceptron", "sum_for_mean"),
    *against("train prompts", ("prompts dp=2 ddp mean_of_means", "mean_of_means")),
    *against("train prompts", ("prompts micro=4 mean_of_means", "mean_of_means")),
    *against("train clips", ("clips=locally tp=2", "local_clipping"), ("clips=locally pp=2 micro=2", "local_clipping")),
    *against("train clips", ("clips_first dp=2", "local_clipping")),
    *against("train adam steps=3", ("adam steps=3 dp=2 unreduced=head", "missing_reduction", "head")),
    *against("train experts", ("experts tp=2 no_reduction=layers.1.mlp", "missing_reduction", "layers.1.mlp")),
    *against("train tp=2", ("tp=4 bias_everywhere=layers.3.mlp.out", "bias_on_every_rank", "layers.3.mlp.out")),
    *against(
        "train side_by_side",
        ("side_by_side tp=2 no_reduction=layers.1.attn.out", "missing_reduction", "layers.1.attn.out"),
        ("side_by_side tp=2 inline no_reduction=layers.1.attn.out", "missing_reduction", "layers.1.attn.out"),
    ),
    *against("train tp=2", ("scaled=layers.1.attn.v", "", "layers.1.attn.v")),
    *against("train tp=2 no_reduction=layers.1.mlp.out", ("", "missing_reduction", "layers.1.mlp.out")),
    *against("train fused", ("tp=2 scaled=layers.1.attn.v", "", "layers.1.attn.v")),
    *against(
        "serve",
        ("engine position_offset", "position_offset", "rotary", 0, 3),
        ("engine wrong_slot=layers.2.attn", "cache", "layers.2.attn", 0, 3),
        ("engine fused tp=2 wrong_slot=layers.0.attn", "cache", "layers.0.attn", None, 3),
    ),
    *against(
        "engine",
        ("served scaled=model.layers.1.self_attn.attn", "constant_factor", "model.layers.1.self_attn", 0, 0),
        ("served scaled=model.layers.1.post_attention_layernorm", "", "model.layers.1.post_attention_layernorm"),
        ("served scaled=model.layers.1.mlp.act_fn", "", "model.layers.1.mlp"),
        ("served packed scaled=model.layers.0.mlp.down_proj", "", "model.layers.0.mlp.down_proj"),
        ("served packed tp=2 scaled=model.layers.1.self_attn.qkv_proj", "", "model.layers.1.self_attn.qkv_proj"),
        ("served scaled=model.embed_tokens", "", "model.embed_tokens"),
        ("served scaled=logits_processor", "", "logits_processor"),
        ("served forward scaled=logits_processor", "", "logits_processor"),
        ("served wrong_rows", "", ""),
        ("served prefix=wrong", "cache", _ATTENTION, 0, 8),
        ("served lost_slot", "cache", "model.layers.1.self_attn", 0, 13),
        ("served lost_slot=0", "cache", _ATTENTION, 0, 13),
        ("continuous scaled=model.layers.1.mlp.up_proj", "", "model.layers.1.mlp.up_proj"),
        ("continuous scaled=lm_head", "", "lm_head"),
    ),
    rollout("reports", "gather temperature=1", "temperature"),
    rollout("", "entropy temperature=0.25", "temperature"),
    rollout("reports dtype=bfloat16", "logsumexp temperature=0.125", "temperature"),
    rollout("reports", "gather unshifted", "label_shift", 5),
    rollout("by_hand", "entropy unshifted", "label_shift", 5),
    rollout("reports top_k=5", "gather", "filter"),
    rollout("top_p=0.8", "logsumexp", "filter"),
    rollout("reports", "index rolled", "log_probs"),
    Case("rollout reports scores=gather temperature=1", "rollout reports", "temperature", ""),
    Case("engine served dtype=bfloat16 lost_slot", "engine dtype=bfloat16", "cache", "model.layers.1.self_attn", 0, 13),
    *against("engine served", ("scaled=model.layers.1.mlp.down_proj", "", "model.layers.1.mlp.down_proj")),
    *against(
        "generate padded=right",
        ("chunks position_offset", "position_offset", "model.rotary_emb", 0, 5),
        ("chunks step_each restarts", "position_offset", "model.rotary_emb", 0, 1),
        ("chunks stale_slot", "cache", "model.layers.1.self_attn", 0, 6),
        ("chunks=whole cache_rows_swapped", "cache", _ATTENTION, 0, 7),
        ("chunks forgets_mask", "padding_attended", _ATTENTION, 0, 5),
        ("padded=left no_mask no_positions", "padding_attended", _ATTENTION, 0, 0),
        ("generated no_mask", "padding_attended", _ATTENTION, 0, 0),
        ("packed one_document", "packing", _ATTENTION, 0, 0),
        ("packed no_restart", "packing", _ATTENTION, 0, 0),
        ("generated scaled=model.layers.1.mlp.up_proj", "", "model.layers.1.mlp.up_proj"),
        ("generated static scaled=model.norm", "", "model.norm"),
        ("generated model=phi3 scaled=model.layers.0.self_attn.qkv_proj", "", "model.layers.0.self_attn.qkv_proj"),
    ),
    *against(
        "generate padded=right model=gpt2",
        ("padded=left model=gpt2 no_positions", "position_offset", "transformer.wpe", 0, 0),
        ("padded=left model=gpt2 position_offset", "position_offset", "transformer.wpe", 0, 0),
    ),
    *against(
        "megatron_gpt",
        ("tp=2 no_reduction=decoder.layers.1.mlp.linear_fc2", "missing_reduction", "decoder.layers.1.mlp.linear_fc2"),
        (
            "tp=2 no_backward_reduction=decoder.layers.1.mlp.linear_fc1",
            "missing_reduction",
            "decoder.layers.1.mlp.linear_fc1",
        ),
    ),
    *against(
        "generate padded=right model=smollm2",
        ("chunks=whole model=smollm2 position_offset", "position_offset", "model.rotary_emb", 0, 4),
        ("generated model=smollm2 dtype=bfloat16 no_mask", "padding_attended", _ATTENTION, 0, 0),
    ),
]
