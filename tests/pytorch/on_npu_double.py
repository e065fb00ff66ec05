"""Checks of the recorder on the npu test double, which needs a process of its own. It is run by test_npu.py."""

import enum
import json
import sys
import types
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

from msprobe import compare
from msprobe.pytorch import PrecisionDebugger, seed_all
from msprobe_core.dump.reader import read_dump
from msprobe_core.numerics import fingerprint
from msprobe_torch.reduced_floats import reduced_precision
from tests.pytorch import npu_double, summaries_on_npu_double
from tests.pytorch.models import Lambda


def forward(self, x):
    x, _ = npu_double.torch_npu.npu_rms_norm(self.layers(x), x[0])
    return self.norm(x).square().mean()


def train(device, around):
    torch.manual_seed(0)
    layers = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(8, 8), nn.GELU())))
    model, x = Lambda(forward, layers=layers, norm=nn.BatchNorm1d(8).eval()).to(device), torch.randn(4, 8).to(device)
    npu_double.syncs.clear()
    with around:
        model(x).backward()
    syncs = len(npu_double.syncs)
    return [parameter.grad.cpu() for parameter in model.parameters()], syncs


def dump(name):
    return read_dump(Path(name, "step0/rank0/dump.json"))


def check_step_has_the_hosts_records_after_one_wait():
    gradients, syncs = train("npu", PrecisionDebugger(dump_path="npu", level="mix"))
    assert all(map(torch.equal, gradients, train("npu", nullcontext())[0]))
    train("cpu", PrecisionDebugger(dump_path="cpu", level="mix"))
    on_device, on_host = (
        {leaf.row: leaf for c in dump(d).calls for leaf in c.leaves if leaf.is_tensor} for d in ("npu", "cpu")
    )
    assert (syncs, dump("npu").environment["device"], dump("npu").problems) == (1, "npu", [])
    assert on_device.keys() == on_host.keys() and len(on_host) > 100
    assert "NPU.npu_rms_norm.0.backward.output.1" in on_host
    for row, leaf in on_host.items():
        mine = on_device[row]
        assert mine.statistics == pytest.approx(leaf.statistics, rel=1e-5, abs=1e-6 * leaf.norm), row
        assert fingerprint.distance(mine.fingerprint, mine.norm, leaf.fingerprint, leaf.norm) <= 1e-6 * leaf.norm
        assert leaf.call.is_backward or mine.entry["origin"] == leaf.entry["origin"], row


def check_tensors_are_saved_and_an_uncounted_write_is_seen():
    model, x = nn.Identity(), torch.zeros(3).to("npu")
    with PrecisionDebugger(dump_path="saved", task="tensor", level="L0", model=model):
        model(x)
        x.host[1] = 9
        model(x)
    leaves = [call.leaves[0] for call in dump("saved").calls if call.kind == "module"]
    assert [(leaf.entry["Max"], dump("saved").load(leaf).max()) for leaf in leaves] == [(0, 0), (9, 9)]


def check_kernel_dump_surrounds_one_call():
    for direction in ("forward", "backward"):
        config = {"task": "tensor", "level": "L2", "tensor": {"list": [f"Functional.gelu.1.{direction}"]}}
        Path("l2.json").write_text(json.dumps(config))
        npu_double.driver_calls.clear()
        train("npu", PrecisionDebugger("l2.json", dump_path=direction))
        calls = [call for call in npu_double.driver_calls if call[0] != "synchronize"]
        (file,) = Path(direction).absolute().glob("step0/kernel_config_*.json")
        assert calls == [("init_dump",), ("set_dump", str(file)), ("finalize_dump",)]
        assert json.loads(file.read_text())["dump"]["dump_path"] == str(file.parent)


def check_convolutions_are_noted_as_reduced_unless_switched_off():
    for conv, expected in ((None, True), (types.SimpleNamespace(allow_hf32=False), False)):
        npu_double.torch_npu.npu.conv = conv
        with PrecisionDebugger(dump_path=f"conv_{expected}"):
            torch.ones(2).to("npu")
        environment = dump(f"conv_{expected}").environment
        assert [environment[key] for key in ("tf32", "tf32_conv", "tf32_rnn")] == [False, expected, False]
    assert reduced_precision("cuda") == {"tf32": False, "tf32_conv": True, "tf32_rnn": True}
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    assert reduced_precision("cuda") == {"tf32": False, "tf32_conv": False, "tf32_rnn": True}


def check_the_switches_that_override_pytorchs():
    cube_math = enum.IntEnum("CubeMathType", "KEEP_DTYPE DOWN_PRECISION USE_FP16 USE_HF32 USE_FP32_ADD", start=0)
    for allow_hf32 in (False, True):
        found = []
        for choice in (None, *cube_math):
            npu_double.torch_npu.npu.matmul = types.SimpleNamespace(allow_hf32=allow_hf32, cube_math_type=choice)
            found.append(reduced_precision("npu")["tf32"])
        assert found == [allow_hf32, False, True, True, True, False]
    npu_double.torch_npu.npu.matmul = types.SimpleNamespace(allow_hf32=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        for capability, override, expected in (((8, 0), "1", True), ((8, 0), "0", False), ((7, 5), "1", False)):
            patch.setattr(torch.cuda, "get_device_capability", lambda capability=capability: capability)
            patch.setenv("NVIDIA_TF32_OVERRIDE", override)
            assert any(reduced_precision("cuda").values()) == expected


def check_the_wrappers_of_transfer_to_npu_are_no_source():
    npu_double.torch_npu.__file__, wrappers = "/packages/torch_npu/__init__.py", {"torch": torch}
    exec(compile("ones = lambda: torch.ones(2)", "/packages/torch_npu/contrib/transfer_to_npu.py", "exec"), wrappers)
    with PrecisionDebugger(dump_path="transfer"):
        wrappers["ones"]()
    assert "on_npu_double.py:" in dump("transfer").calls[0].source


def check_mindspeed_ops_and_seeding():
    sys.modules["mindspeed"], ffn = types.ModuleType("mindspeed"), types.ModuleType("mindspeed.ops.ffn")
    sys.modules[ffn.__name__], ffn.npu_ffn = ffn, lambda x, weight: x @ weight
    fusion = sys.modules["mindspeed.core.fusion"] = types.ModuleType("mindspeed.core.fusion")
    fusion.imported_earlier, x = ffn.npu_ffn, torch.ones(2, 2).to("npu")
    with PrecisionDebugger(dump_path="mindspeed"):
        ffn.npu_ffn(x, x), fusion.imported_earlier(x, x)
    assert [call.name for call in dump("mindspeed").calls] == [f"MindSpeed.npu_ffn.{n}.forward" for n in (0, 1)]
    seed_all(7, mode=True)
    assert ("manual_seed_all", 7) in npu_double.driver_calls and torch.are_deterministic_algorithms_enabled()


def check_trace_waits_once_a_step():
    for device in ("cpu", "npu"):
        torch.manual_seed(0)
        model, x = nn.Linear(300, 300).to(device), torch.randn(4, 300).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)
        npu_double.syncs.clear()
        for _ in range(3):
            with PrecisionDebugger(task="trace", dump_path=f"trace-{device}", model=model) as debugger:
                model(x).square().mean().backward()
                optimizer.step()
        debugger.close()
    assert len(npu_double.syncs) == 3 and compare("trace-npu", "trace-cpu")


if __name__ == "__main__":
    for name, check in {**globals(), **vars(summaries_on_npu_double)}.items():
        if name.startswith("check_"):
            check()
            print(name)
