"""What the records say of calls: names, arguments, dataflow and statistics."""

import ctypes
import math
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from msprobe_core.io.free_text import digest
from msprobe_core.numerics.summary import summarise_with_numpy
from tests.pytorch.models import Lambda, Tiny, train_tiny


def values(call):
    return {leaf.label: leaf.value for leaf in call.leaves if not leaf.is_tensor}


def test_calls_have_the_names_they_were_written_with(recording):
    a, recurrent = torch.ones(2, 2), nn.GRUCell(2, 2)
    with recording(level="L1").step() as run:
        a + a, 1 + a, a * 2, 2 * a, 1 - a, a / 2, a**2, a @ a, -a, 1 < a, a[0], a.T  # noqa: SIM300
        a += 1
        a.add(a), torch.add(a, a), F.logsigmoid(a), torch.linalg.vector_norm(a), torch.ops.aten.relu(a), recurrent(a, a)
        a.shape, a.size(0), a.is_contiguous(), len(a), a.tolist()
    operators = "add radd mul rmul rsub truediv pow matmul neg gt getitem".split()
    others = (
        "Tensor.T Tensor.__iadd__ Tensor.add Torch.add Functional.logsigmoid Torch.vector_norm Aten.relu VF.gru_cell"
    )
    assert list(run.calls()) == [
        f"{name}.0.forward" for name in (*(f"Tensor.__{o}__" for o in operators), *others.split())
    ]


def test_arguments_are_as_written_and_defaults_are_true(recording):
    x, kernel = torch.ones(1, 1, 3, 3), torch.ones(1, 1, 2, 2)
    with recording().step() as run:
        F.layer_norm(x, (3,), None, eps=0.5), F.softmax(x, -1), F.conv2d(x, kernel), x.view(3, 3), x.std(), F.gelu(x)
    norm, softmax, conv, view, std, gelu = (call.body for call in run.calls().values())
    assert (norm["arg_names"], list(norm["input_kwargs"])) == (["input", "normalized_shape", "weight"], ["eps"])
    assert (softmax["arg_names"], softmax["input_kwargs"]) == (["input", "dim"], {})
    assert conv["defaults"] == {"bias": None, "stride": [1, 1], "dilation": [1, 1], "groups": 1}
    assert view["arg_names"] == ["input"]
    assert not {"unbiased", "correction"} & std.get("defaults", {}).keys()
    assert gelu["defaults"] == {"approximate": "none"}
    assert "test_records.py:" in norm["source"] and not norm["source"].startswith("/")


def test_each_input_names_the_call_that_made_it(recording):
    model = Tiny()
    with recording().step(model) as run:
        train_tiny(model)
    calls = run.calls()
    origins = {leaf.row: leaf.entry["origin"] for call in calls.values() for leaf in call.leaves if leaf.is_tensor}
    assert origins["Module.norm.LayerNorm.forward.0.input.0"] == "Tensor.flatten.0.forward.output.0"
    assert origins["Torch.relu.0.forward.input.0"] == "Functional.layer_norm.0.forward.output.0"
    assert origins["Functional.linear.0.forward.input.1"] == "Module.fc.Linear.forward.0.parameters.weight"
    assert origins["Torch.relu.0.backward.input.0"] == "Functional.linear.0.backward.output.1"
    assert calls["Functional.layer_norm.0.forward"].module == "norm"
    assert calls["Module.norm.LayerNorm.forward.0"].body["settings"]["eps"] == 1e-5
    assert run.dump().environment.items() >= {"device": "cpu", "world_size": 1, "tf32": False}.items()


def test_buffers_before_and_after(recording):
    model = nn.BatchNorm1d(2)
    with recording().step(model) as run:
        model(torch.tensor([[1.0, 1.0], [3.0, 3.0]]))
        model.eval()(torch.ones(2, 2))
    training, evaluating = (run.calls()[f"Module.BatchNorm1d.forward.{number}"].body for number in range(2))
    assert training["buffers"]["running_mean"]["Max"] == 0
    assert training["buffers_after"]["running_mean"]["Max"] == pytest.approx(0.2)
    assert "buffers_after" not in evaluating


def in_thread(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()


UNCOUNTED_WRITES = {
    "data": lambda x, alias: x.data.view(-1)[777].fill_(9),
    "numpy view from before the step": lambda x, alias: alias.__setitem__(777, 9),
    "raw pointer": lambda x, alias: ctypes.c_float.from_address(alias.ctypes.data + 4 * 777).__setattr__("value", 9),
    "storage": lambda x, alias: torch.empty(0).set_(x.untyped_storage())[777].fill_(9),
    "another thread": lambda x, alias: in_thread(lambda: x.data[777].fill_(9)),
}


@pytest.mark.parametrize("level", ["L0", "mix"])
@pytest.mark.parametrize("write", UNCOUNTED_WRITES)
def test_a_write_behind_the_version_counter_is_seen(recording, level, write):
    model, x = nn.Identity(), torch.zeros(100_000)
    alias = x.numpy()
    with recording(level=level, task="tensor").step(model) as run:
        model(x)
        UNCOUNTED_WRITES[write](x, alias)
        assert x._version == 0
        model(x)
    inputs = [run.calls()[f"Module.Identity.forward.{number}"].leaves[0] for number in range(2)]
    assert [(leaf.entry["Max"], run.tensor(leaf.row).max()) for leaf in inputs] == [(0, 0), (9, 9)]
    assert inputs[1].entry["origin"] == inputs[1].row


def test_reused_addresses_and_inference_tensors_are_read_afresh(recording):
    model = nn.Identity()
    with recording(level="L0").step(model) as run, torch.inference_mode():
        for value in range(3):
            model(model(torch.full((64,), float(value))).add_(10))
    assert [call.leaves[0].entry["Max"] for call in run.calls().values()] == [0, 10, 1, 11, 2, 12]


@pytest.mark.parametrize(
    "dtype", "float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2 int8 uint8 uint16 int64 bool complex64".split()
)
def test_statistics_and_files_of_every_dtype(recording, dtype):
    x = (torch.arange(90_000.0).reshape(300, 300) % 101).to(getattr(torch, dtype)).T  # float16 cannot hold its sum
    model = nn.Identity()
    with recording(task="tensor", level="L0").step(model) as run:
        model(x)
    leaf = run.calls()["Module.Identity.forward.0"].leaves[0]
    exact = x.to(torch.complex128).abs()
    expected = torch.stack([exact.max(), exact.min(), exact.mean(), exact.norm()]).tolist()
    assert leaf.statistics == pytest.approx(expected, rel=1e-7)
    saved = run.tensor(leaf.row)
    assert saved.dtype == x.dtype and torch.equal(saved.to(torch.complex128).abs(), exact)
    assert summarise_with_numpy(np.abs(run.dump().load(leaf))).max == exact.max()


def test_nonfinite_and_uninitialised_values(recording):
    with recording().step() as run:
        torch.tensor([1.0, math.inf, 3.0]).neg(), torch.empty(4).fill_(1)
    calls = run.calls()
    negated = calls["Tensor.neg.0.forward"].leaves[1].entry
    assert (negated["Min"], negated["finite"]["Min"], negated["nonfinite"]["neginf"]) == (-math.inf, -3, 1)
    before, _, after = calls["Tensor.fill_.0.forward"].leaves
    assert (before.entry["Max"], before.fingerprint, after.entry["Max"]) == (None, None, 1)


def test_any_argument_is_recorded_or_noted_as_opaque(recording):
    class Hostile:
        def __getattribute__(self, name):
            raise RuntimeError(name)

    cycle = []
    cycle += [cycle] * 20
    model = Lambda(lambda self, *args, **kwargs: None)
    with recording().step(model) as run:
        model(
            Hostile(),
            cycle,
            (x for x in "a"),
            {torch.ones(1): 1, "\udc80": "\udc80"},
            10**30,
            np.float32(2),
            big=[0] * 10**5,
        )
    found = values(run.calls()["Module.Lambda.forward.0"])
    assert found["input.0"].endswith("Hostile")
    assert (found["input.1.0"], found["input.2"], found[f"input.3.{digest('?')}"], found["big"]) == (
        "list",
        "generator",
        digest("?"),
        "list",
    )
    assert (found["input.4"], found["input.5"]) == (10**30, 2)


def test_optimizer_steps_and_clipping_are_marked(recording):
    from torch.nn.utils import clip_grad_norm_

    model = Tiny()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5, fused=True)
    with recording(task="tensor").step(model) as run:
        train_tiny(model)
        clip_grad_norm_(model.parameters(), 1.0)
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        train_tiny(model)
        optimizer.step()
    calls = {call.name: call for call in run.dump().calls}
    regions = {name: call.body.get("region") for name, call in calls.items()}
    assert (regions["Torch.vector_norm.0.forward"], regions["Functional.mse_loss.1.forward"]) == ("clip_grad", None)
    assert regions["Torch._fused_adamw_.0.forward"] == "optimizer"
    assert calls["Optimizer.AdamW.step.0"].body["settings"]["lr"] == 0.5
    assert torch.equal(run.tensor("Torch._fused_adamw_.0.forward.output.0.0"), model.conv.weight)


def test_library_ops(recording):
    @torch.library.custom_op("recorded::triple", mutates_args=())
    def triple(x: torch.Tensor, times: int = 3) -> torch.Tensor:
        return x * times

    triple.register_autograd(lambda context, gradient: gradient * 3)
    x = torch.ones(2, requires_grad=True)
    with recording().step() as run:
        triple(x).sum().backward()
    calls = run.calls()
    assert calls["recorded.triple.0.forward"].body["defaults"] == {"times": 3}
    assert calls["recorded.triple.0.backward"].tensors("output")[0].entry["Max"] == 3


def test_none_among_arguments_and_results(recording):
    run, model = recording(), Lambda(lambda self, x: (torch.nn.functional.linear(x, x, None), None))
    with run.step(model):
        model(torch.ones(2, 2))
    assert [[leaf.label for leaf in call.nulls] for call in run.dump().calls] == [[], ["bias"], ["output.1"]]
