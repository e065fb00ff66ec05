"""What the frame of an optimizer's step holds."""

import pytest
import torch
from torch import nn

X = torch.linspace(-1, 2, 12).reshape(3, 4)
PATHS = ["0.weight", "0.bias", "2.weight", "2.bias"]


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))


def frames(run, step=-1):
    return [call for call in run.dump(step).calls if call.kind == "optimizer"]


def section(frame, name):
    return {leaf.label: leaf for leaf in frame.tensors(name)}


def norms(tensors):
    return pytest.approx([float(tensor.detach().double().norm()) for tensor in tensors], rel=1e-6)


def recorded_norms(frame, name):
    return [leaf.norm for leaf in frame.tensors(name)]


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
def test_weights_and_gradients_on_both_sides_of_the_step(recording, model, level):
    run, idle = recording(level=level), nn.Parameter(torch.ones(2))
    groups = [{"params": model[0].parameters(), "lr": 0.5}, {"params": [*model[2].parameters(), idle]}]
    optimizer, before = torch.optim.SGD(groups, lr=0.1), norms([*model.parameters(), idle])
    with run.step(model):
        model(X).square().sum().backward()
        model[2].bias.grad.data.mul_(3)
        optimizer.step()
    calls = run.dump().calls
    frame, leaves = calls[-1], {leaf.row: leaf for call in calls for leaf in call.leaves}
    assert frame.name == "Optimizer.SGD.step.0" and frame.settings["lr"] == 0.5
    assert [(group.settings["lr"], group.parameters) for group in frame.groups] == [
        (0.5, tuple(PATHS[:2])),
        (0.1, (*PATHS[2:], "group1.2")),
    ]
    assert list(section(frame, "parameters")) == [*PATHS, "group1.2"] and list(section(frame, "gradients")) == PATHS
    assert recorded_norms(frame, "parameters") == before
    assert recorded_norms(frame, "gradients") == norms(parameter.grad for parameter in model.parameters())
    assert recorded_norms(frame, "parameters_after") == norms([*model.parameters(), idle])
    assert all(leaves[section(frame, "parameters")[path].origin].call.module == path[0] for path in PATHS)
    makers = [leaves[leaf.origin].call for leaf in frame.tensors("gradients")]
    assert [(call.is_backward, call.module) for call in makers[:3]] == [(True, "0"), (True, "0"), (True, "2")]
    assert makers[3] is frame


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.LBFGS])
def test_gradients_are_those_of_the_closures_first_run(recording, model, kind):
    run, optimizer, given = recording(), kind(model.parameters(), lr=0.1), []

    def closure():
        optimizer.zero_grad()
        (loss := model(X).square().sum()).backward()
        given.append(norms(parameter.grad for parameter in model.parameters()))
        return loss

    before = norms(model.parameters())
    with run.step(model):
        optimizer.step(closure)
    (frame,) = frames(run)
    assert (recorded_norms(frame, "parameters"), recorded_norms(frame, "gradients")) == (before, given[0])
    assert recorded_norms(frame, "parameters_after") == norms(model.parameters())
    assert run.calls()["Tensor.square.0.forward"].region is None


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scale_is_noted_and_a_skipped_step_has_no_frame(recording, model, fused):
    run, optimizer = recording(), torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for factor in (torch.inf, 1):
        with run.step(model):
            optimizer.zero_grad()
            scaler.scale(model(X).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    assert [run.dump(step).header.loss_scale for step in range(2)] == [1024, 512]
    assert not frames(run, 0)
    (frame,) = frames(run, 1)
    assert frame.settings.get("grad_scale") == (512 if fused else None)
    assert section(frame, "gradients")["2.bias"].tensor.max == 3 * frame.settings.get("grad_scale", 1)


@pytest.mark.parametrize(
    ("options", "sections", "paths"),
    [
        ({"list": ["Module.2."]}, {"parameters", "gradients", "parameters_after"}, PATHS[2:]),
        ({"list": ["Optimizer"]}, {"parameters", "gradients", "parameters_after"}, PATHS),
        ({"scope": ["Module.0.Linear.forward.0"] * 2}, {"parameters", "gradients", "parameters_after"}, PATHS[:2]),
        ({"data_mode": ["backward"]}, {"gradients"}, PATHS),
        ({"data_mode": ["forward", "output"]}, {"parameters_after"}, PATHS),
    ],
)
def test_filters(recording, model, options, sections, paths):
    run = recording(statistics=options)
    with run.step(model):
        model(X).sum().backward()
        torch.optim.SGD(model.parameters()).step()
    (frame,) = frames(run)
    assert {(leaf.section, leaf.label) for leaf in frame.leaves} == {(s, path) for s in sections for path in paths}


def test_the_tensor_task_saves_the_new_weights(recording, model):
    run = recording(task="tensor", level="L0")
    with run.step(model):
        model(X).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
    assert torch.equal(run.tensor("Optimizer.SGD.step.0.parameters_after.0.weight"), model[0].weight)


def test_a_step_that_raised_is_marked(recording, model):
    run = recording()
    with run.step(model), pytest.raises(ZeroDivisionError):
        torch.optim.SGD(model.parameters()).step(lambda: 1 / 0)
    assert [(frame.raised, frame.leaves) for frame in frames(run)] == [(True, ())]
