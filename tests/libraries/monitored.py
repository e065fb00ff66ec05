"""The monitor under DeepSpeed and Megatron Core. Each of two ranks checks its own rows."""

from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.loss_scaler import LossScaleConfig
from deepspeed.utils.timer import NoopTimer

from msprobe_core.monitor.alerts.analysis import analyse
from tests.libraries.on_cpu import with_deepspeed, with_megatron
from tests.monitor.ranks import RANK, loss, start
from tests.monitor.runs import mlp, table


def check(name, train, model, optimizer, prefix="", tolerance=1e-4):
    """Against a plain twin. Where the ranks hold parts of a tensor, the squares of their norms add up to its own."""
    twin = mlp().to(next(model.parameters()).dtype).float()
    twin_optimizer = torch.optim.Adam(twin.parameters(), lr=1e-3)
    monitor = start(name, model, optimizer, mv_distribution=True, ur_distribution=True, alert={})
    for step in range(4):
        train(partial(loss, step=step))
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


def deepspeed(stage, bfloat16=False):
    model = cast_mlp(torch.bfloat16 if bfloat16 else torch.float32)
    optimizer, train = with_deepspeed(model, stage, bfloat16)
    check(f"zero{stage}" if stage else "whole", train, model, optimizer, tolerance=0.1 if bfloat16 else 1e-4)


def deepspeed_with_flat_copies():
    """The engine chooses this wrapper only for its fused Adam, which needs a GPU."""
    model = cast_mlp(torch.bfloat16)
    config = LossScaleConfig(torch.bfloat16, dynamic_loss_scale=False, static_loss_scale=1, dynamic_loss_args=None)
    optimizer = FP16_Optimizer(torch.optim.Adam(model.parameters()), None, config, torch.bfloat16, verbose=False)
    optimizer.timers = NoopTimer()

    def train(loss_of):
        optimizer.backward(loss_of(model))
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad.div_(2))
        optimizer.step()

    check("whole_flat", train, model, optimizer, tolerance=0.1)


def megatron(name, sharded, dtype, float32_layer=None):
    layers = cast_mlp(dtype)
    if float32_layer is not None:  # the optimizer's group then has another order than the buffers
        layers[float32_layer].float().register_forward_pre_hook(lambda _, args: args[0].float())
    model, optimizer, train = with_megatron(layers, sharded, overlapped=not sharded)
    check(name, train, model, optimizer, "module.", tolerance=0.1 if dtype == torch.bfloat16 else 1e-4)


def cast_mlp(dtype):
    layers = mlp().to(dtype)
    layers[1].inplace = False  # ZeRO-3's hooks forbid it
    layers.register_forward_pre_hook(lambda _, args: args[0].to(dtype))
    return layers
