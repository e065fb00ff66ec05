import json

import msadapter
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch import nn

import msprobe.mindspore
import msprobe.pytorch
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from tests.mindspore.msrun import run_two_workers

VALUES = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


def read(folder, index=0):
    dump = read_dump(find_dumps(folder)[index].path)
    assert dump.problems == []
    return dump


def test_backward_still_works_after_an_experiment():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.tensor(VALUES)
    other = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    assert msprobe.compare_models(other, model, x, copy_weights=True).verdict == "identical"
    model(x).sum().backward()
    assert model[0].weight.grad is not None


@pytest.mark.parametrize("package", [msprobe.pytorch, msprobe.mindspore])
def test_either_import_records_under_pytorchs_names(tmp_path, package):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.tensor(VALUES)
    functions = torch.matmul, msadapter.matmul, F.softmax, torch.Tensor.sum
    with package.PrecisionDebugger(dump_path=tmp_path, level="mix", model=model):
        y = F.softmax(model(x), dim=-1)
        torch.matmul(y, y.T).sum(), y.size(), torch.is_tensor(y)
    assert (torch.matmul, msadapter.matmul, F.softmax, torch.Tensor.sum) == functions
    dump = read(tmp_path)
    assert dump.framework == "mindtorch"
    assert [call.name.removesuffix(".0.forward") for call in dump.calls if not call.is_frame] == [
        *("Functional.linear", "Module.0.Linear.forward.0", "Functional.relu", "Module.1.ReLU.forward.0"),
        *("Functional.softmax", "Tensor.T", "Torch.matmul", "Tensor.sum"),
    ]
    assert all("test_names.py:" in call.source for call in dump.calls)


def test_a_fused_op_is_one_npu_record(tmp_path):
    x = torch.tensor(VALUES)
    with msprobe.pytorch.PrecisionDebugger(dump_path=tmp_path):
        torch_npu.fast_gelu(x)
    assert [call.name for call in read(tmp_path).calls] == ["NPU.fast_gelu.0.forward"]


def test_a_collective_between_two_workers_is_recorded_with_its_group(tmp_path):
    script = """
import msadapter, torch, torch.distributed as dist
from msprobe.pytorch import PrecisionDebugger
dist.init_process_group(backend="mccl")
x = torch.tensor([dist.get_rank() + 1.0])
with PrecisionDebugger(dump_path="dump"):
    dist.all_reduce(x)
"""
    run_two_workers(tmp_path, script)
    for rank in (0, 1):
        (call,) = read(tmp_path / "dump", rank).calls
        assert (call.name, call.body["group_ranks"]) == ("Distributed.all_reduce.0.forward", [0, 1])
        assert [leaf.entry["Max"] for leaf in call.tensors("input", "output")] == [rank + 1, 3]


def test_training_with_adamw_keeps_its_bits_and_marks_the_optimizers_calls(tmp_path):
    def train():
        model = nn.Linear(4, 4, bias=False)
        model.load_state_dict({"weight": torch.tensor(VALUES.T @ VALUES)})
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            torch.tanh(model(torch.tensor(VALUES))).sum().backward()
            optimizer.step()
        return model.weight.numpy().tobytes()

    with msprobe.pytorch.PrecisionDebugger(dump_path=tmp_path, level="mix"):
        recorded = train()
    assert recorded == train() != (VALUES.T @ VALUES).tobytes()
    calls = read(tmp_path).calls
    assert [call.body["settings"]["lr"] for call in calls if call.kind == "optimizer"] == [0.1, 0.1]
    assert calls[-2].region == "optimizer"
    first, second = ({leaf.path: leaf for leaf in call.leaves} for call in calls if call.kind == "optimizer")
    assert list(first) == ["parameters.weight", "gradients.weight", "parameters_after.weight"]
    assert first["parameters.weight"].norm != first["parameters_after.weight"].norm == second["parameters.weight"].norm


def test_seed_all_removes_dropout_and_reseeds_each_draw():
    x = torch.tensor(VALUES)
    msprobe.pytorch.seed_all(rm_dropout=True, is_enhanced=True)
    outputs, draws = [nn.Dropout(0.5)(x), F.dropout(x, 0.5)], [torch.randn(3).numpy().tobytes() for _ in range(2)]
    msprobe.pytorch.seed_all()
    assert all(np.array_equal(output.numpy(), VALUES) for output in outputs)
    assert draws[0] == draws[1]


def test_a_data_loader_can_drive_the_steps(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"dump_path": str(tmp_path / "dump"), "enable_dataloader": True}))
    debugger = msprobe.pytorch.PrecisionDebugger(config)
    for batch in torch.utils.data.DataLoader(list(torch.tensor(VALUES)), batch_size=2):
        torch.tanh(batch)
    debugger.close()
    assert [[call.op for call in read(tmp_path / "dump", step).calls] for step in (0, 1)] == [["tanh"]] * 2


def test_msprobe_run_detects_mindtorch(cli, tmp_path):
    script = "import msadapter, torch\ntorch.nn.Linear(2, 2)(torch.tensor([[1.0, 2.0]]))\n"
    (tmp_path / "infer.py").write_text(script)
    cli("run", "-o", "dump", "infer.py")
    dump = read(tmp_path / "dump")
    assert dump.framework == "mindtorch"
    assert [call.name for call in dump.calls] == ["Functional.linear.0.forward", "Module.Linear.forward.0"]


@pytest.mark.parametrize("level", ["L0", "L1"])
def test_a_missing_zero_grad_is_found(tmp_path, level):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    for run, zeroes in (("golden", True), ("healthy", True), ("target", False)):
        debugger = msprobe.pytorch.PrecisionDebugger(dump_path=tmp_path / run, level=level, model=model)
        for step in range(2):
            for weight in model.parameters() if zeroes or step == 0 else ():
                weight.grad = None
            with debugger:
                model(torch.tensor(VALUES)).sum().backward()
        debugger.close()
    assert msprobe.compare(tmp_path / "healthy", tmp_path / "golden", workers=1).verdict == "identical"
    (cause,) = msprobe.compare(tmp_path / "target", tmp_path / "golden", workers=1).causes
    assert (cause.step, cause.rule) == (1, "accumulated_gradient")
