"""One of two gloo ranks that trains with the real DeepSpeed or Megatron Core on CPU, and checks its own rows."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from msprobe_core.monitor.alerts.gathering import analyse
from tests.monitor.ranks import RANK, loss, start
from tests.monitor.runs import mlp, table


def check(name, train, model, optimizer, prefix="", tolerance=1e-4):
    """Against a plain twin. Where the ranks hold parts of a tensor, the squares of their norms add up to its own."""
    twin = mlp().to(next(model.parameters()).dtype).float()
    twin_optimizer = torch.optim.Adam(twin.parameters(), lr=1e-3)
    monitor = start(name, model, optimizer, mv_distribution=True, ur_distribution=True, alert={})
    for step in range(4):
        train(step)
        twin.zero_grad()
        loss(twin, step).backward()
        dist.barrier()
        for path, parameter in twin.named_parameters():
            expected = {"grad_unreduced": parameter.grad.norm()}
            dist.all_reduce(parameter.grad.div_(2))
            expected["grad_reduced"] = parameter.grad.norm()
            if step:
                expected["exp_avg"] = twin_optimizer.state[parameter]["exp_avg"].norm()
            for kind, norm in expected.items():
                ranks = [RANK] if kind == "grad_unreduced" or name.startswith("whole") else [0, 1]
                rows = [table(Path(name), kind, rank).get((prefix + path, step)) for rank in ranks]
                found = sum(float(row["norm"]) ** 2 for row in rows if row) ** 0.5
                assert abs(found - norm) <= tolerance * norm, (name, kind, path, step, found, norm)
        twin_optimizer.step()
        dist.barrier()
    monitor.close()
    assert analyse(Path(name)).anomalies == []


def deepspeed():
    os.environ |= {"DS_ACCELERATOR": "cpu", "LOCAL_RANK": str(RANK), "LOCAL_SIZE": "2"}
    import deepspeed
    from deepspeed.comm import torch as communication

    communication.build_shm_op = lambda: None  # gloo does without this extension, which takes minutes to compile
    for stage in (1, 2, 3):
        model = mlp()
        model[1].inplace = False  # stage 3's hooks forbid it
        config = {"train_micro_batch_size_per_gpu": 16, "zero_allow_untested_optimizer": True, "gradient_clipping": 0}
        config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        inner = torch.optim.Adam(model.parameters(), lr=1e-3)
        engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=inner, config=config)

        def train(step, engine=engine):
            engine.backward(loss(engine, step))
            engine.step()

        check(f"zero{stage}", train, model, optimizer)


def megatron():
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig

    # Megatron names the GPU outright, so those names are pointed at the CPU.
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.type = lambda x, to=None, name=torch.Tensor.type: x.to(to) if to else name(x).replace(".", ".cuda.")
    torch.cuda.synchronize = lambda *_: None
    for factory in ("tensor", "zeros", "ones"):
        original = getattr(torch, factory)
        setattr(
            torch, factory, lambda *args, original=original, **kwargs: original(*args, **kwargs | {"device": "cpu"})
        )
    parallel_state.initialize_model_parallel()
    for name, sharded, dtype in [
        ("whole", False, torch.float32),
        ("parts", True, torch.float32),
        ("parts16", True, torch.bfloat16),
        ("whole16", False, torch.bfloat16),
    ]:
        layers = mlp().to(dtype)
        layers.register_forward_pre_hook(lambda _, args, dtype=dtype: args[0].to(dtype))
        layers.config = TransformerConfig(num_layers=1, num_attention_heads=1, hidden_size=8)
        options = {"use_distributed_optimizer": sharded}
        buffers = DistributedDataParallelConfig(grad_reduce_in_fp32=True, overlap_grad_reduce=not sharded, **options)
        model = DistributedDataParallel(layers.config, buffers, layers)
        half = dtype == torch.bfloat16
        settings = OptimizerConfig(lr=1e-3, weight_decay=0, clip_grad=0, bf16=half, params_dtype=dtype, **options)
        optimizer = get_megatron_optimizer(settings, [model])

        def train(step, model=model, optimizer=optimizer):
            model.zero_grad_buffer()
            optimizer.zero_grad()
            loss(model, step).backward()
            model.finish_grad_sync()
            optimizer.step()

        check(name, train, model, optimizer, "module.", tolerance=0.1 if half else 1e-4)


if __name__ == "__main__":
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=RANK, world_size=2)
    {"deepspeed": deepspeed, "megatron": megatron}[sys.argv[2]]()
