"""Published checkpoints in float4, and in float8 with scales."""

import pytest
import torch
from safetensors.torch import save_file

from msprobe_core.checkpoint import weights
from msprobe_core.dump.tensors.pt import read_pt
from tests.checkpoint.conftest import statuses


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(weights, "_BLOCK", 150)
    torch.manual_seed(0)


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="PyTorch has float4 from 2.8")
@pytest.mark.parametrize("save", [torch.save, save_file])
def test_float4_has_its_values(compare, tmp_path, save):
    codes = torch.randint(16, (20, 12))
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([grid, -grid])[codes]
    packed = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    state = {"w": packed.view(torch.float4_e2m1fn_x2), "row": packed[0].clone().view(torch.float4_e2m1fn_x2)}
    save(state | {"after": torch.ones(2, dtype=torch.uint8)}, tmp_path / "float4")
    golden = {"w": values, "row": values[0], "after": torch.ones(2, dtype=torch.uint8)}
    assert statuses(compare(golden, tmp_path / "float4")) == {"w": "cast", "row": "cast"}
    assert statuses(compare({**golden, "w": values + 0.5}, tmp_path / "float4"))["w"] == "differs"
    torch.save(state["w"], tmp_path / "dumped.pt")
    assert read_pt(tmp_path / "dumped.pt").tolist() == packed.tolist()


def quantise(weight, block):
    """Returns the float8 values, their scales and the scale of each element."""
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: len(weight), : weight.shape[1]]
    return (weight / spread).to(torch.float8_e4m3fn), scales, spread


@pytest.mark.parametrize(("block", "ending"), [((16, 16), "scale_inv"), ((1, 24), "scale"), ((40, 24), "scale")])
def test_float8_is_compared_with_its_scales(compare, block, ending):
    weight = torch.randn(40, 24) * torch.linspace(0.01, 0.1, 40)[:, None]
    values, scales, spread = quantise(weight, block)

    def port(scales, name="fc"):
        return {f"{name}.weight": values, f"{name}.weight_{ending}": scales}

    assert compare({"fc.weight": weight}, port(scales)) == {
        "fc.weight": "cast: it is float8_e4m3fn with scales here and float32 in the golden checkpoint"
    }
    assert statuses(compare({"fc.weight": weight}, port(scales, "linear"))) == {"fc.weight": "cast"}
    restored = (values.float() * spread).bfloat16()
    assert statuses(compare(port(scales), {"fc.weight": restored})) == {"fc.weight": "cast"}
    assert statuses(compare(port(scales), {"fc.weight": restored * 1.04})) == {"fc.weight": "differs"}
    for wrong in (scales * 1.03, 1 / scales):
        assert statuses(compare({"fc.weight": weight}, port(wrong))) == {"fc.weight": "differs"}
    assert statuses(compare(port(scales), port(scales * 1.01))) == {f"fc.weight_{ending}": "differs"}
