"""`slice` and `request_id`. Every axis here has the length that is cut, so a shape does not tell a weight."""

from types import SimpleNamespace

import pytest
import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = torch.nn.Linear(6, 6), torch.nn.BatchNorm1d(6)
        self.matrix = torch.nn.Parameter(torch.randn(6, 6))

    def forward(self, x):
        return self.norm(self.fc(x)) @ (self.matrix.t() * 2)


@pytest.mark.parametrize("level", ["mix", "L1"])
def test_a_request_is_recorded_alone_and_weights_whole(recording, level):
    model, x = Net(), torch.randn(6, 6, requires_grad=True)
    run, optimizer = (
        recording(task="tensor", level=level, tensor={"request_id": "b"}),
        torch.optim.SGD(model.parameters()),
    )
    for tokens in ({"a": 1, "b": 2, "c": 3}, {"a": 6}, None):
        with run.step(model, scheduled_tokens=tokens):
            model(x).sum().backward()
            optimizer.step()
    assert sorted(path.name for path in run.path.glob("step*")) == ["step0", "step2"]
    assert torch.equal(run.tensor("Functional.linear.0.forward.input.0", 0), x[1:3])
    assert torch.equal(run.tensor("Functional.linear.0.forward.input.0", 1), x)
    calls = run.calls(0)

    def rows(name):
        return [leaf.shape[0] for leaf in calls[name].leaves if leaf.is_tensor]

    assert rows("Functional.linear.0.forward") == [2, 6, 6, 2]
    assert sorted(rows("Functional.linear.0.backward")) == [2, 2, 6, 6]
    assert rows("Functional.batch_norm.0.forward") == [2, 6, 6, 6, 6, 2]
    assert rows("Tensor.__matmul__.0.forward") == [2, 6, 2] and sorted(rows("Tensor.__matmul__.0.backward")) == [
        2,
        2,
        6,
    ]
    assert calls["Functional.batch_norm.0.forward"].leaves[0].origin == "Functional.linear.0.forward.output.0"
    states = [leaf for call in run.dump(0).calls for leaf in call.leaves if "parameters" in leaf.row]
    assert states and all(leaf.shape[0] == 6 for leaf in states)


class Runner:
    """Like vllm-ascend's, it moves the requests that decode to the front, and passes the scheduler's dict as it is."""

    def execute(self, debugger, scheduled, x):
        self.input_batch = SimpleNamespace(req_ids=sorted(scheduled, key=scheduled.get))
        debugger.start(scheduled_tokens=scheduled)
        x.abs()
        debugger.step()


@pytest.mark.parametrize(("request_id", "rows"), [("a", [3, 4, 5]), ("a-0badc0de", [3, 4, 5]), ("ab", [0])])
def test_a_request_of_vllm_is_found_by_its_own_id_and_in_the_runners_order(recording, request_id, rows):
    run = recording(task="tensor", tensor={"request_id": request_id})
    Runner().execute(run.debugger, {"a-0badc0de": 3, "ab-12345678": 1, "c-9abcdef0": 2}, torch.arange(6))
    assert run.tensor("Tensor.abs.0.forward.input.0").tolist() == rows


def test_a_request_that_never_came_is_named(recording, caplog):
    run = recording(statistics={"request_id": "z"})
    Runner().execute(run.debugger, {"a-0badc0de": 6}, torch.arange(6))
    run.debugger.close()
    assert "`request_id` 'z' was in no batch. The first had the id 'a'" in caplog.text
    assert "never called" not in caplog.text


def test_slices_apply_by_axis_and_length(recording):
    slices = [{"dim": 1, "end": 1}, {"dim": 1, "begin": 1, "end": -1}, {"dim": 0, "end": 2, "size": 5}, {"dim": 7}]
    run, x = recording(statistics={"slice": slices}), torch.randn(3, 4)
    with run.step():
        x.abs()
    leaf = run.calls()["Tensor.abs.0.forward"].leaves[0]
    assert leaf.shape == [3, 2] and leaf.norm == pytest.approx(x[:, 1:3].norm().item())
