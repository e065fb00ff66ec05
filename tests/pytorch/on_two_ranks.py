"""Records one scenario a step on each of two gloo ranks. It is run by test_distributed.py."""

import os
import sys
from functools import partial
from types import ModuleType

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.pytorch.models import Tiny, train_tiny


def peer_sample(debugger, rank):
    model = Tiny()
    debugger.start(model)
    train_tiny(model, rank)
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)


def collectives(debugger, rank):
    alone = [dist.new_group([member]) for member in range(2)][rank]
    mine = [torch.full((2,), rank + 1.0) for _ in range(6)]
    debugger.start()
    all_reduce(mine[0], op=dist.ReduceOp.MAX)
    work = dist.all_reduce(mine[1], async_op=True)
    dist.all_reduce(mine[2], group=alone)
    work.wait()
    dist.broadcast(mine[3], 1)
    dist.all_gather_into_tensor(torch.empty(4), mine[2])
    dist.all_gather([torch.empty(2), torch.empty(2)], mine[2])
    dist.send(mine[2], group_dst=1) if rank == 0 else dist.recv(mine[4], 0)
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, mine[2], 1 - rank), dist.P2POp(dist.irecv, mine[5], 1 - rank)]
    ):
        work.wait()


def trains_alike(wrap):
    def scenario(debugger, rank):
        results = []
        for recorded in (False, True):
            torch.manual_seed(0)
            model = wrap(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)))
            optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(2, 3, 4)[rank]
            if recorded:
                debugger.start(model)
            for _ in range(2):
                model(x).square().sum().backward()
                optimizer.step()
            debugger.stop()
            results.append([getattr(p, "full_tensor", p.detach)() for p in model.parameters()])
        assert all(map(torch.equal, *results))

    return scenario


def fully_sharded(model):
    fully_shard(model[0])
    return fully_shard(model)


def tensor_parallel(model):
    return parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})


def dtensor(debugger, rank):
    x = distribute_tensor(torch.arange(4.0), init_device_mesh("cpu", (2,)), [Shard(0)])
    debugger.start()
    x.neg().redistribute(placements=[Replicate()])


class LateWork(dist.Work):
    """One `Work` for a whole batch, as NCCL and HCCL give. Nothing is sent until it is waited for."""

    def __init__(self, transfers):
        super().__init__()
        self.transfers = transfers


def wait_or_transfer(work, wait=dist.Work.wait):
    for started in [transfer() for transfer in work.transfers] if isinstance(work, LateWork) else [work]:
        wait(started)


def batches(debugger, rank):
    mine, group, later = [torch.full((2,), rank + 1.0) for _ in range(5)], dist.group.WORLD, []
    send, receive = dist.ProcessGroup.send, dist.ProcessGroup.recv

    def launch(ops):
        transfers = {dist.isend: send, dist.irecv: receive}
        return [LateWork([partial(transfers[op.op], group, [op.tensor], op.peer, 0) for op in ops])]

    npu_c10d = ModuleType("torch_npu.distributed.distributed_c10d")
    npu_c10d.launch = launch
    exec("def _batch_isend_irecv(p2p_op_list): return launch(p2p_op_list)", vars(npu_c10d))

    def exchange(buffer):
        ops = [dist.P2POp(dist.isend, mine[2], 1 - rank), dist.P2POp(dist.irecv, buffer, 1 - rank)]
        dist.batch_isend_irecv(ops)[0].wait()

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, npu_c10d.__name__, npu_c10d)
        patch.setattr(dist.Work, "wait", wait_or_transfer)
        patch.setattr(dist, "batch_isend_irecv", npu_c10d._batch_isend_irecv)
        patch.setattr(dist.ProcessGroup, "_start_coalescing", lambda *_: None)
        patch.setattr(dist.ProcessGroup, "_end_coalescing", lambda *_: LateWork(later))
        patch.setattr(dist.ProcessGroup, "send", lambda *args: later.append(partial(send, *args)))
        patch.setattr(dist.ProcessGroup, "recv", lambda *args: later.append(partial(receive, *args)))
        debugger.start()
        with dist._coalescing_manager():
            dist.all_reduce(mine[0])
        with dist._coalescing_manager(async_ops=True) as batch:
            dist.all_reduce(mine[1], async_op=True)
        batch.wait()
        with dist._coalescing_manager(group, torch.device("cpu"), async_ops=True) as batch:
            dist.isend(mine[2], 1 - rank), dist.irecv(mine[3], 1 - rank)
        batch.wait()
        exchange(mine[4])
        debugger.stop()


SCENARIOS = {
    "peer_sample": peer_sample,
    "collectives": collectives,
    "ddp": trains_alike(nn.parallel.DistributedDataParallel),
    "fsdp": trains_alike(fully_sharded),
    "tensor_parallel": trains_alike(tensor_parallel),
    "dtensor": dtensor,
    "batches": batches,
}


def main(debugger, rank, meeting_place):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{meeting_place}", rank=rank, world_size=2)
    for scenario in SCENARIOS.values():
        scenario(debugger, rank)
        debugger.step()
    dist.barrier()
    dist.destroy_process_group()
