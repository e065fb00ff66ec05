"""Every collective leaves one record. `./dev lowest` also runs this on a PyTorch that hands few of them to a mode."""

import inspect
import os
import sys
from types import ModuleType

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import broadcast, gather, irecv, isend, recv, send  # as a program does, before recording

from msprobe import compare
from msprobe.pytorch import PrecisionDebugger
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from tests.pytorch.processes import Child

pytestmark = pytest.mark.filterwarnings("ignore")

NPU_GATHER = """
import torch.distributed as dist

def _gather(tensor, gather_list=None, dst=0, group=None, async_op=False):
    dist.all_gather(gather_list or [tensor.clone(), tensor.clone()], tensor, group=group)
"""


def on_two_ranks(folder, job, *args):
    """Returns the dump of each rank."""

    def main(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", init_method=f"file://{folder}.meeting", rank=rank, world_size=2)
        debugger = PrecisionDebugger(dump_path=folder, level="mix")
        job(debugger, rank, *args)
        debugger.step()
        debugger.close()
        dist.barrier()
        dist.destroy_process_group()

    for child in [Child(main, rank) for rank in range(2)]:
        child.result()
    return [read_dump(location.path) for location in find_dumps(folder)]


def collectives_in(dump):
    """The name of each, with the largest element of each output."""
    assert not dump.problems
    calls = [call for call in dump.calls if call.prefix == "Distributed"]
    assert all("test_collectives.py" in call.source for call in calls)
    return [(call.op, [leaf.entry.get("Max") for leaf in call.tensors("output")]) for call in calls]


def call_each(debugger, rank):
    def mine():
        return torch.full((2,), rank + 1.0)

    before = [(function.__code__, inspect.signature(function)) for function in (send, isend)]
    debugger.start()
    assert inspect.signature(isend) == before[1][1]
    if rank == 0:
        send(mine(), 1)
        irecv(mine(), 1).wait()
    else:
        assert recv(mine(), 0) == 0
        isend(mine(), 0).wait()
    for work in dist.batch_isend_irecv([dist.P2POp(isend, mine(), 1 - rank), dist.P2POp(irecv, mine(), 1 - rank)]):
        work.wait()
    broadcast(mine(), 1)
    dist.all_reduce(mine())
    dist.reduce(mine(), 0, async_op=True).wait()
    dist.scatter(mine(), [mine() * 5, mine() * 7] if rank == 0 else None)
    gather(mine(), [mine(), mine()] if rank == 0 else None)
    debugger.stop()
    assert [(function.__code__, inspect.signature(function)) for function in (send, isend)] == before


def test_each_has_one_record_with_what_arrived(tmp_path):
    first, second = map(collectives_in, on_two_ranks(tmp_path / "dump", call_each))
    assert first == [
        *(("send", [1]), ("irecv", [2]), ("isend", [1]), ("irecv", [2]), ("broadcast", [2]), ("all_reduce", [3])),
        *(("reduce", [3]), ("scatter", [5, 5, 7]), ("gather", [1, 1, 2])),
    ]
    del second[6]  # `reduce` leaves anything in the tensor of a rank that is not its destination
    assert second == [
        *(("recv", [1]), ("isend", [2]), ("isend", [2]), ("irecv", [1]), ("broadcast", [2]), ("all_reduce", [3])),
        *(("scatter", [7]), ("gather", [2])),
    ]


def test_the_others_have_one_record_each_on_a_backend_that_has_them_all(tmp_path):
    def job():
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        with PrecisionDebugger(dump_path=tmp_path):
            dist.reduce_scatter(torch.ones(2), [torch.ones(2), torch.ones(2)])
            dist.all_to_all([torch.ones(2), torch.ones(2)], [torch.ones(2), torch.ones(2)])
            dist.all_gather([torch.ones(2), torch.ones(2)], torch.ones(2))
            dist.all_gather_into_tensor(torch.ones(4), torch.ones(2))
            dist._all_gather_base(torch.ones(4), torch.ones(2))
            dist.reduce_scatter_tensor(torch.ones(2), torch.ones(4))
            dist.all_to_all_single(torch.ones(2), torch.ones(2))

    Child(job).result()
    dump = read_dump(find_dumps(tmp_path)[0].path)
    assert [name for name, _ in collectives_in(dump)] == [
        *("reduce_scatter", "all_to_all", "all_gather", "all_gather_into_tensor", "_all_gather_base"),
        *("reduce_scatter_tensor", "all_to_all_single"),
    ]


def gather_as_torch_npu_does(debugger, rank):
    module = ModuleType("torch_npu.distributed.distributed_c10d")
    exec(compile(NPU_GATHER, dist.__file__, "exec"), vars(module))  # in a library's file, which is no source
    sys.modules[module.__name__] = module
    dist.gather = dist.distributed_c10d.gather = module._gather
    debugger.start()
    for function in (dist.gather, gather):
        function(torch.full((2,), rank + 1.0), [torch.zeros(2), torch.zeros(2)] if rank == 0 else None)


def test_the_gather_of_torch_npu_and_the_one_that_it_replaces(tmp_path):
    first, second = map(collectives_in, on_two_ranks(tmp_path / "dump", gather_as_torch_npu_does))
    assert (first, second) == ([("gather", [1, 1, 2])] * 2, [("gather", [2])] * 2)


def pipeline(debugger, rank, epsilon):
    torch.manual_seed(rank)
    stage, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8, 1e-5 if rank else epsilon)), torch.randn(4, 8)
    debugger.start(stage)
    if rank == 0:
        send(stage(x).detach(), 1)
    else:
        recv(x, 0)
        stage(x)


def test_a_fault_is_followed_through_a_send_to_the_rank_that_made_it(tmp_path):
    for name, epsilon in (("golden", 1e-5), ("healthy", 1e-5), ("faulty", 0.1)):
        on_two_ranks(tmp_path / name, pipeline, epsilon)
    assert compare(tmp_path / "healthy", tmp_path / "golden").verdict == "identical"
    causes = compare(tmp_path / "faulty", tmp_path / "golden").causes
    assert [(cause.rank, cause.module, cause.rule) for cause in causes] == [(0, "1", "setting")]
