"""The key `load` of mindstudio-probe's configuration."""

import pytest
import torch
from torch import nn

from msprobe import MsprobeError

LAST = "Module.2.Linear.forward.0"


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2))


@pytest.fixture
def source(recording, model):
    run = recording(task="tensor")
    for _ in range(2):
        with run.step(model):
            run.output = model(torch.ones(4, 2))
    return run


def test_the_listed_call_gets_the_saved_input_at_the_listed_steps(recording, model, source):
    run, outputs = recording(load={"path": str(source.path), "modules": [LAST], "step": [1]}), []
    for _ in range(2):
        with run.step(model):
            outputs.append(model(torch.zeros(4, 2)))
    assert [torch.equal(output, source.output) for output in outputs] == [False, True]
    assert not run.path.exists()
    outputs[1].sum().backward()
    assert model[0].bias.grad.any()


def test_dump_after_load_records_the_loaded_input(recording, model, source):
    run = recording(task="tensor", load={"path": str(source.path), "modules": [LAST], "dump_after_load": True})
    with run.step():
        model(torch.zeros(4, 2))
    assert torch.equal(run.tensor(f"{LAST}.input.0"), source.tensor(f"{LAST}.input.0"))
    assert not run.tensor("Module.0.Linear.forward.0.input.0").any()


def test_a_dump_of_mindstudio_probe_can_be_loaded(recording, peer_samples):
    golden = peer_samples / "26.2.0" / "torch_tensor_mix" / "golden"
    name = "Module.fc.Linear.forward.0"
    saved = torch.load(next(golden.glob(f"step0/*/dump_tensor_data/{name}.input.0.pt")))
    model = nn.Sequential()
    model.fc = nn.Linear(saved.shape[-1], 1)
    with recording(load={"path": str(golden), "modules": [name]}).step(model):
        output = model(torch.zeros_like(saved))
    assert torch.equal(output, model(saved))


def test_what_cannot_be_loaded_is_told(recording, model, source, caplog):
    next(source.path.glob("step0/*/*/Module.0.Linear.forward.0.input.0.pt")).unlink()
    names = ["Module.0.Linear.forward.0", LAST, "Module.1.Tan.forward.0"]
    run = recording(load={"path": str(source.path), "modules": names})
    with run.step(model):
        output = model(torch.zeros(1, 2))
    run.debugger.close()
    assert torch.equal(output, source.output)
    for words in (
        "the file is missing",
        "[4, 3] in the dump and [1, 3] here",
        "Did you mean 'Module.1.Tanh.forward.0'",
    ):
        assert words in caplog.text
    with pytest.raises(MsprobeError, match="must list distinct calls"):
        recording(load={"path": str(source.path), "modules": []})
