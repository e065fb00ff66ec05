"""Write `tests/data/checkpoints` with the real DeepSpeed and Megatron Core, on two CPU ranks.

Beside each checkpoint lie its whole weights, as the library itself joins them.
Usage: torchrun --nproc-per-node 2 -m tests.checkpoint.write_samples FOLDER
"""

import argparse
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from tests.libraries import on_cpu  # isort: skip  # it sets the environment that the libraries read

from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec
from megatron.core.transformer import MLATransformerConfig, multi_latent_attention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe import grouped_gemm_util


def zero(folder, stage):
    """Sizes that two ranks do not divide, with a frozen weight, a tied one and a buffer."""
    torch.manual_seed(stage)
    model = torch.nn.Sequential(*(torch.nn.Linear(*sizes) for sizes in ((3, 5), (5, 5), (5, 5), (5, 3))))
    model[2].weight = model[1].weight
    model[3].weight.requires_grad_(False)
    model.register_buffer("table", torch.randn(3))
    config = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": True}, "zero_allow_untested_optimizer": True}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    groups = [{"params": [p for p in model.parameters() if p.ndim == ndim and p.requires_grad]} for ndim in (2, 1)]
    engine, *_ = on_cpu.deepspeed.initialize(model=model, optimizer=torch.optim.Adam(groups), config=config)
    engine.backward(engine(torch.randn(2, 3).bfloat16()).sum())
    engine.step()
    engine.save_checkpoint(folder)
    if dist.get_rank() == 0:
        whole = get_fp32_state_dict_from_zero_checkpoint(folder)
        save_file({name: tensor.clone() for name, tensor in whole.items()}, folder.with_suffix(".safetensors"))
        for script in folder.glob("*.py"):
            script.unlink()


def megatron(folder, **sizes):
    """Latent attention, grouped gated experts and multi-token prediction, as in DeepSeek-V3."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**sizes)
    shape = {"num_layers": 2, "hidden_size": 8, "num_attention_heads": 2, "ffn_hidden_size": 6, "mtp_num_layers": 1}
    shape |= {"q_lora_rank": 4, "kv_lora_rank": 4, "qk_head_dim": 2, "qk_pos_emb_head_dim": 2, "v_head_dim": 2}
    config = MLATransformerConfig(
        **sizes,
        **shape,
        num_moe_experts=4,
        moe_grouped_gemm=True,
        gated_linear_unit=True,
        add_bias_linear=False,
        rope_type="rope",
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
    )
    spec = get_gpt_layer_local_spec(4, True, multi_latent_attention=True, moe_use_legacy_grouped_gemm=True)
    spec.submodules.self_attention.submodules.core_attention = IdentityOp  # it has no weights, and needs a GPU
    is_first, is_last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
    torch.manual_seed(parallel_state.get_pipeline_model_parallel_rank())
    mtp = get_gpt_mtp_block_spec(config, spec, False) if is_last else None
    model = GPTModel(config, spec, 8, 4, is_first, is_last, position_embedding_type="none", mtp_block_spec=mtp)
    for name, parameter in model.named_parameters():
        if ".experts." in name:  # or the expert ranks would start alike
            parameter.data += dist.get_rank()
    rank = dist.get_rank()
    shard = f"mp_rank_{rank:02}" if "tensor_model_parallel_size" in sizes else f"mp_rank_00_{rank:03}"
    (folder / shard).mkdir(parents=True)
    args = argparse.Namespace(**sizes, num_experts=4, hidden_size=8, swiglu=True)
    torch.save({"args": args, "model": model.state_dict()}, folder / shard / "model_optim_rng.pt")
    sharded = model.sharded_state_dict(metadata={"dp_cp_group": parallel_state.get_data_parallel_group()})
    apply_factories(sharded)
    ranks = [None, None]
    dist.all_gather_object(ranks, [part for part in nested_values(sharded) if isinstance(part, ShardedTensor)])
    whole = {}
    for part in ranks[0] + ranks[1]:
        whole.setdefault(part.key, torch.zeros(part.global_shape))[part.global_slice()] = part.data.detach()
    if rank == 0:
        save_file(whole, folder.with_suffix(".safetensors"))


if __name__ == "__main__":
    root = Path(sys.argv[1])
    dist.init_process_group("gloo")
    for stage in (2, 3):
        zero(root / f"zero{stage}", stage)
    on_cpu.point_megatron_at_the_cpu()
    grouped_gemm_util.assert_grouped_gemm_is_available = lambda: None  # only the forward pass needs it
    torch.Tensor.cuda = lambda tensor: tensor
    multi_latent_attention.HAVE_TE = False  # it is true without TransformerEngine too
    for kind in ("tensor", "expert", "pipeline"):
        megatron(root / f"megatron_{kind}", **{f"{kind}_model_parallel_size": 2})
