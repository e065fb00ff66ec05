"""One of two gloo ranks. It trains under each wrapper, into a folder of that name, and checks its own rows."""

import copy
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from msprobe.pytorch import TrainerMon
from tests.monitor.runs import ALERTING, ALL_OPS, assert_describes, batch, mlp, table

RANK = int(os.environ["RANK"])
STEPS, AT = 6, 3


def start(name, model, optimizer, groups=None, **extra):
    os.environ["MONITOR_OUTPUT_DIR"] = name
    config = Path(f"{name}{RANK}.json")
    config.write_text(json.dumps(ALERTING | {"ndigits": 20} | extra))
    monitor = TrainerMon(config)
    monitor.set_monitor(model, optimizer, **groups or {})
    return monitor


def loss(model, step, micro=0):
    return (model(batch(100 * step + 10 * RANK + micro)) - 1).square().mean()


def by_hand(name, skipping_rank=None, seed=0, **extra):
    model = mlp(seed)
    optimizer = torch.optim.Adam(model.parameters())
    monitor = start(name, model, optimizer, **extra)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss(model, step).backward()
        for path, parameter in model.named_parameters():
            skips = (step, RANK, path) == (AT, skipping_rank, "2.weight")
            dist.all_reduce(parameter.grad.clone() if skips else parameter.grad)
            parameter.grad /= 2
        optimizer.step()
    monitor.close()
    return model


def wrapped(name, wrap, prefix=""):
    """Every gradient and moment against a plain twin, whose gradients are reduced by hand."""
    twin = mlp()
    model = wrap(copy.deepcopy(twin))
    optimizer, twin_optimizer = (torch.optim.Adam(each.parameters()) for each in (model, twin))
    monitor = start(name, model, optimizer, ops=ALL_OPS, mv_distribution=True, alert={})
    for step in range(3):
        for each in (model, twin):
            each.zero_grad()
            loss(each, step).backward()
        optimizer.step()
        for path, parameter in twin.named_parameters():
            expected = {"grad_unreduced": parameter.grad.clone(), "grad_reduced": parameter.grad}
            dist.all_reduce(parameter.grad.div_(2))
            if step:
                expected["exp_avg"] = twin_optimizer.state[parameter]["exp_avg"]
            for kind, tensor in expected.items():
                own = tensor.chunk(2)[RANK] if name == "fsdp" and kind != "grad_unreduced" else tensor
                assert_describes(table(Path(name), kind, RANK)[prefix + path, step], own)
        twin_optimizer.step()
    monitor.close()


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def spike_under_ddp():
    def amplify(module, args, output):
        output.register_hook(lambda gradient: gradient * (1000 if (step, RANK) == (AT, 1) else 1))

    model = DistributedDataParallel(mlp())
    model.module[2].register_forward_hook(amplify)
    optimizer = torch.optim.Adam(model.parameters())
    monitor = start("spike", model, optimizer, {"dp_group": dist.group.WORLD})
    for step in range(STEPS):
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()
    monitor.close()


if __name__ == "__main__":
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=RANK, world_size=2)
    by_hand("healthy", cc_distribution={"enable": True, "cc_pre_hook": True})
    by_hand("skip0", skipping_rank=0)
    by_hand("skip1", skipping_rank=1, wg_distribution=False)
    by_hand("shards", seed=RANK)
    wrapped("ddp", lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True), "module.")
    wrapped("fsdp", sharded)
    spike_under_ddp()
    dist.barrier()
    dist.destroy_process_group()
