import shutil

import numpy as np
import pytest

from msprobe import MsprobeError, compare
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from msprobe_core.record.config import load_config
from msprobe_core.record.tasks import OverflowOptions, StatisticsOptions, TensorOptions
from msprobe_mindspore.kernels import dump_settings
from tests.mindspore.nets import read

SCRIPT = """
import sys
import mindspore as ms
from mindspore import nn
from msprobe.mindspore import PrecisionDebugger
from tests.mindspore.nets import sample

class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first_fc = nn.Dense(4, 4)
        self.block = nn.SequentialCell(nn.LayerNorm((4,), epsilon=float(sys.argv[2])), nn.Dense(4, 4))

    @ms.jit
    def construct(self, x):
        return self.block(self.first_fc(x))

ms.set_seed(0)
net, debugger = Net(), PrecisionDebugger(dump_path=sys.argv[1], task="tensor", level="L2", step=[1])
for step in range(3):
    with debugger:
        net(sample(2, 4, seed=step)).asnumpy()
"""


def settings(task="tensor", target="Ascend", step=(), **options):
    tasks = {"tensor": TensorOptions, "statistics": StatisticsOptions, "overflow_check": OverflowOptions}
    config = load_config(None, {"task": task, "level": "L2", "step": list(step), task: options}, tasks)
    return dump_settings(config, target)["common_dump_settings"]


def test_two_kernel_dumps_compare(python, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "target" / "rank_0").mkdir(parents=True)
    assert "dumped no kernel" not in python("train.py", "golden", 1e-5).stderr
    assert "held an earlier run" in python("train.py", "target", 1e-2).stderr
    assert [place.step for place in find_dumps(tmp_path / "golden")] == [1]
    dump = read(tmp_path / "golden")
    assert [(call.op, call.module) for call in dump.calls] == [
        *(("MatMul", "first_fc"), ("BiasAdd", "first_fc"), ("LayerNorm", "block.0")),
        *(("MatMul", "block.1"), ("BiasAdd", "block.1")),
    ]
    x, weight, product = map(dump.load, dump.calls[0].tensors("input", "output"))
    np.testing.assert_allclose(product, x @ weight.T, rtol=1e-5, atol=1e-6)
    copy = shutil.copytree(tmp_path / "golden", tmp_path / "copy")
    assert compare(tmp_path / "golden", copy / "rank_0").verdict == "identical"
    cause = compare(tmp_path / "target", tmp_path / "golden").causes[0]
    assert (cause.record, cause.module) == ("Kernel.LayerNorm.0.forward", "block.0")


def test_eager_code_is_said_to_leave_no_kernels(python):
    script = """
from mindspore import ops
from msprobe.mindspore import PrecisionDebugger
with PrecisionDebugger(dump_path="dump", task="tensor", level="L2"):
    ops.ones(3).sum().asnumpy()
"""
    assert "MindSpore dumped no kernel" in python("-c", script).stderr


def test_the_configuration_is_translated():
    chosen = settings(step=[0, "2-4"], list=["name-regex(.*MatMul.*)"], data_mode=["output"], file_format="bin")
    expected = {"iteration": "0|2-4", "dump_mode": 1, "input_output": 2, "file_format": "bin", "saved_data": "tensor"}
    assert expected.items() <= chosen.items()
    assert settings("statistics", summary_mode=["max", "mean"])["statistic_category"] == ["max", "avg"]
    assert settings("overflow_check")["op_debug_mode"] == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "statistics", "target": "CPU"}, '"task": "tensor"'),
        ({"scope": ["a", "b"]}, "takes no `scope`"),
        ({"list": ["Functional.relu.0.forward"]}, "names kernels"),
    ],
)
def test_a_configuration_that_cannot_work_is_refused(options, message):
    with pytest.raises(MsprobeError, match=message):
        settings(**options)


def test_a_table_of_statistics_and_a_damaged_file(tmp_path):
    folder = tmp_path / "rank_3" / "Net" / "0" / "5"
    folder.mkdir(parents=True)
    (folder / "statistic.csv").write_text(
        "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape,"
        "Max Value,Min Value,L2Norm Value\n"
        'Tanh,Default_act-Tanh_Tanh-op0,0,0,10,input,0,32,float32,"(2,4)",2,-inf,inf\n'
        'Tanh,Default_act-Tanh_Tanh-op0,0,0,11,output,0,32,float32,"(2,4)",0.96,-1,1.5\n'
    )
    (folder / "Add.Default_Add-op0.0.0.12.output.0.DefaultFormat.Float32.npy").write_bytes(b"\x93NUMPY")
    (place,) = find_dumps(tmp_path)
    dump = read_dump(place.path)
    (call,) = dump.calls
    assert (place.step, place.rank, call.name, call.module) == (5, 3, "Kernel.Tanh.0.forward", "act")
    assert [leaf.statistics for leaf in call.leaves] == [(2, -np.inf, None, np.inf), (0.96, -1, None, 1.5)]
    assert "cannot be read" in dump.problems[0]


@pytest.mark.parametrize("device", [0, 11, 40])
def test_the_processes_own_device_is_dumped(monkeypatch, device):
    monkeypatch.setenv("DEVICE_ID", str(device))
    config = load_config(None, {"task": "tensor", "level": "L2"}, {"tensor": TensorOptions})
    assert {device, 15} <= set(dump_settings(config, "Ascend")["common_dump_settings"]["support_device"])
