"""Two real gloo processes. They run once, and record a scenario in each step."""

import pytest

from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from tests.pytorch import on_two_ranks
from tests.pytorch.processes import Child
from tests.pytorch.test_parity import assert_has_the_peers_records


def maxima(call, section):
    return [leaf.entry["Max"] for leaf in call.tensors(section)]


def check_collectives(calls, rank):
    mine, other = rank + 1, 2 - rank
    largest, later, alone = (calls[f"Distributed.all_reduce.{number}.forward"] for number in range(3))
    assert [(maxima(call, "input"), maxima(call, "output")) for call in (largest, later, alone)] == [
        ([mine], [2]),
        ([mine], [3]),
        ([mine], [mine]),
    ]
    assert (largest.body["input_kwargs"]["op"]["value"], later.body["defaults"]["op"]) == (
        "RedOpType.MAX",
        "RedOpType.SUM",
    )
    assert (later.body["group_ranks"], alone.body["group_ranks"]) == ([0, 1], [rank])
    broadcast = calls["Distributed.broadcast.0.forward"]
    assert (maxima(broadcast, "input"), maxima(broadcast, "output")) == ([2 if rank else None], [2])
    assert maxima(calls["Distributed.all_gather_into_tensor.0.forward"], "input") == [None, mine]
    assert maxima(calls["Distributed.all_gather.0.forward"], "output") == [1, 2, mine]
    for name, value in (("recv" if rank else "send", 1), ("isend", mine), ("irecv", other)):
        call = calls[f"Distributed.{name}.0.forward"]
        assert (call.body["peer"], maxima(call, "output")) == (1 - rank, [value])


def check_dtensor(calls, rank):
    entry = calls["Tensor.neg.0.forward"].leaves[0].entry
    assert (entry["shape"], entry["global_shape"], entry["Max"]) == ([2], [4], 1 + 2 * rank)
    assert (entry["device_mesh"], entry["placements"]) == ([0, 1], [{"Shard": {"dim": 0}}])
    gathered = calls["Distributed.all_gather_into_tensor.0.forward"]
    assert (gathered.body["group_ranks"], gathered.tensors("output")[0].entry["Min"]) == ([0, 1], -3)


@pytest.mark.filterwarnings("ignore")
def test_two_ranks(recording, tmp_path, peer_samples):
    run = recording()  # made before the fork
    for child in [Child(on_two_ranks.main, run.debugger, rank, tmp_path / "meeting") for rank in range(2)]:
        assert child.result() == (None, [])
    for rank in range(2):
        dumps = [read_dump(at.path) for at in find_dumps(run.path) if at.rank == rank]
        assert [(dump.problems, dump.environment["world_size"]) for dump in dumps] == [([], 2)] * 7
        theirs = read_dump(peer_samples / f"26.2.0/torch_gloo_2rank/golden/step0/rank{rank}/dump.json")
        assert_has_the_peers_records(dumps[0], theirs)
        _, collectives, ddp, fsdp, parallel, dtensor, batches = (
            {call.name: call for call in dump.calls} for dump in dumps
        )
        check_collectives(collectives, rank)
        check_dtensor(dtensor, rank)
        outputs = [maxima(call, "output") for call in batches.values() if call.prefix == "Distributed"]
        assert outputs == [[3], [3], [rank + 1], [2 - rank], [rank + 1], [2 - rank]]
        assert "Module.module.0.Linear.parameters_grad.1" in ddp
        assert {call.op for call in fsdp.values()} >= {"all_gather_single", "reduce_scatter_single"}
        assert fsdp["Functional.linear.0.forward"].leaves[1].shape == [8, 4]
        assert parallel["Distributed.all_reduce.0.forward"].module == "2"
