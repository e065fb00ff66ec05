from msprobe_core.dump.locations import find_dumps
from tests.mindspore.msrun import run_two_workers
from tests.mindspore.nets import by_name, read

SCRIPT = """
import mindspore as ms
import numpy as np
from mindspore import communication, mint, ops
from msprobe.mindspore import PrecisionDebugger

communication.init()
mine = lambda: ms.Tensor(np.full(2, communication.get_rank() + 1, np.float32))
with PrecisionDebugger(dump_path="dump", level="mix"):
    ops.AllReduce()(mine())
    mint.distributed.all_reduce(mine())
    mint.distributed.all_reduce(mine(), op="max", async_op=True).wait()
    ops.AllGather()(mine())
"""


def test_two_workers_record_as_two_ranks(tmp_path):
    run_two_workers(tmp_path, SCRIPT)
    assert [place.rank for place in find_dumps(tmp_path / "dump")] == [0, 1]
    for rank in (0, 1):
        dump = read(tmp_path / "dump", rank)
        assert dump.environment["world_size"] == 2
        maxima = {
            name: [leaf.entry["Max"] for leaf in call.leaves if leaf.is_tensor] for name, call in by_name(dump).items()
        }
        assert maxima == {
            "Primitive.AllReduce.0.forward": [rank + 1, 3],
            "MintDistributed.all_reduce.0.forward": [rank + 1, 3],
            "MintDistributed.all_reduce.1.forward": [rank + 1, 2],
            "Primitive.AllGather.0.forward": [rank + 1, 2],
        }
        assert all(call.body["group_ranks"] == [0, 1] for call in dump.calls)
