"""Tensors as torch_npu 2.7 and 2.8 pickle them. A stand-in writes these files, not an NPU."""

import sys
from collections import OrderedDict
from types import ModuleType

import numpy as np
import pytest
import torch

from msprobe_core.dump.tensors.pt import read_pt
from tests.checkpoint.conftest import statuses

pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage")


def _rebuild_npu_tensor(*args):
    raise AssertionError("nothing in a pickle may be called")


class OnNpu:
    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        tensor = self.tensor
        place = (tensor.storage(), tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
        return _rebuild_npu_tensor, (*place, False, OrderedDict(), 2)


class ParameterOnNpu(OnNpu):
    def __reduce__(self):
        return torch._utils._rebuild_parameter, (OnNpu(self.tensor), True, OrderedDict())


@pytest.fixture(autouse=True)
def storage_module(monkeypatch):
    monkeypatch.setattr(_rebuild_npu_tensor, "__module__", "torch_npu.utils.storage")
    for name in ("torch_npu", "torch_npu.utils", "torch_npu.utils.storage"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    sys.modules["torch_npu.utils.storage"]._rebuild_npu_tensor = _rebuild_npu_tensor


@pytest.mark.parametrize("saved", [OnNpu, ParameterOnNpu])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_dumped_tensor_is_read(tmp_path, saved, dtype):
    view = torch.arange(24).to(dtype).view(4, 6)[1:, ::2].T
    torch.save(saved(view), tmp_path / "output.pt")
    assert np.array_equal(read_pt(tmp_path / "output.pt").astype(np.float32), view.float().numpy())


@pytest.mark.parametrize("saved", [OnNpu, ParameterOnNpu])
def test_device_weights_beside_a_host_tensor_are_compared(compare, saved):
    weight, step = torch.randn(4, 3), torch.tensor(7)
    assert compare({"w": weight, "step": step}, {"w": saved(weight), "step": step}) == {}
    found = compare({"w": saved(weight), "step": step}, {"w": saved(weight + 1), "step": step})
    assert statuses(found) == {"w": "differs"}
