"""Train with the real DeepSpeed and Megatron Core on CPUs over gloo."""

import contextlib
import os
from importlib import import_module

os.environ |= {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": "2", "TORCHDYNAMO_DISABLE": "1"}

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig

# Gloo does without this extension, which takes minutes to compile.
import_module("deepspeed.comm.torch").build_shm_op = lambda: None
# It refuses float16 on processors that only emulate it.
get_accelerator().is_fp16_supported = lambda: True


def with_deepspeed(model, stage, bfloat16=False, loss_scale=None):
    """Returns the optimizer, and a function that makes one step with the loss that its argument gives for a model."""
    config = {"train_micro_batch_size_per_gpu": 16, "zero_allow_untested_optimizer": True, "gradient_clipping": 0}
    config["bf16"] = {"enabled": bfloat16}
    config["fp16"] = {"enabled": bool(loss_scale), "loss_scale": loss_scale or 0}
    config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 0  # or small weights would never be freed
    groups = [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (2, 1)]
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(groups), config=config)

    def train(loss_of):
        engine.backward(loss := loss_of(engine))
        engine.step()
        return loss

    return optimizer, train


def point_megatron_at_the_cpu():
    """It names the GPU outright."""
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.type = lambda x, to=None, name=torch.Tensor.type: x.to(to) if to else name(x).replace(".", ".cuda.")
    torch.cuda.FloatTensor = torch.FloatTensor
    torch.cuda.synchronize = lambda *_: None
    tensor_parallel.get_cuda_rng_tracker().fork = contextlib.nullcontext
    for factory in ("tensor", "zeros", "ones"):
        original = getattr(torch, factory)
        setattr(torch, factory, lambda *args, original=original, **named: original(*args, **named | {"device": "cpu"}))
    parallel_state.initialize_model_parallel()


def with_megatron(layers, sharded, overlapped=True, loss_scale=None):
    """Returns the wrapped model, the optimizer, and a function as `with_deepspeed` does."""
    layers.config = TransformerConfig(num_layers=1, num_attention_heads=1, hidden_size=8)
    options = {"use_distributed_optimizer": sharded, "overlap_param_gather": sharded and overlapped}
    buffers = DistributedDataParallelConfig(grad_reduce_in_fp32=True, overlap_grad_reduce=overlapped, **options)
    model = DistributedDataParallel(layers.config, buffers, layers)
    dtype = next(layers.parameters()).dtype
    half = {"bf16": dtype == torch.bfloat16, "fp16": bool(loss_scale), "loss_scale": loss_scale, "params_dtype": dtype}
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=1e-3, weight_decay=0, clip_grad=0, **half, **options), [model]
    )

    scale_loss = optimizer.scale_loss  # bound beforehand, as `config.grad_scale_func` is

    def train(loss_of):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        loss = loss_of(model)
        (scale_loss(loss) if loss_scale else loss).backward()
        model.finish_grad_sync()
        optimizer.step()
        return loss

    return model, optimizer, train
