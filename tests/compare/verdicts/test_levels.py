"""The level chooses what `data` and the table hold. The verdict is the same at every level."""

import copy
import csv
import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from msprobe import compare, compare_models
from msprobe.pytorch import PrecisionDebugger
from tests.compare.verdicts.models import Apply, chain, mlp
from tests.compare.verdicts.runs import CLEAR, DIVERGED, X, Y, apart, both, data, expect, forward, record, tokens

EVERY_LEVEL = pytest.mark.parametrize("level", ["L0", "L1", "mix"])


def two_passes(level, zero, model=mlp):
    """`zero(model, is_target)` comes before each of two steps, which have no optimizer."""

    def run(folder, is_target):
        net = model()

        def step(seed):
            zero(net, is_target)
            F.mse_loss(net(data(8, 16, seed=seed)), Y).backward()

        record(folder, net, lambda: step(1), lambda: step(2), level=level)
        return net.fc1.weight.grad

    return apart(*both(run))


@EVERY_LEVEL
def test_gradients_that_are_never_zeroed(level):
    assert two_passes(level, lambda model, is_target: is_target or model.zero_grad()) > 0.3
    assert [cause.step for cause in expect(DIVERGED, says="earlier one only here.*zero_grad").causes] == [1]


def test_gradients_that_are_zeroed_in_the_middle_of_an_accumulation():
    assert two_passes("L1", lambda model, is_target: is_target and model.zero_grad()) > 0.3
    expect(DIVERGED, says="earlier one only in the golden run")


def test_gradients_that_a_live_model_holds_from_before_are_no_fault():
    target, golden = both(lambda *_: mlp())
    target(X).sum().backward()
    assert compare_models(target, golden, X).verdict == "identical"


@pytest.mark.parametrize("zero", [lambda model, is_target: model.zero_grad(set_to_none=is_target), lambda *_: None])
def test_gradients_that_both_runs_zero_or_keep(zero):
    assert two_passes("L1", zero) == 0
    expect(["identical"])


@EVERY_LEVEL
def test_an_embedding_that_is_not_tied(level):
    def run(folder, is_target):
        model, ids = chain(embed=nn.Embedding(20, 8), act=nn.Tanh(), head=nn.Linear(8, 20)), tokens(12, below=20)
        model.head.weight = copy.deepcopy(model.embed.weight) if is_target else model.embed.weight
        record(folder, model, lambda: F.cross_entropy(model(ids), ids.roll(1)).backward(), level=level)
        return model.embed.weight.grad

    assert apart(*both(run)) > 0.2
    expect(DIVERGED, says="share their weight only in the golden run")


@EVERY_LEVEL
def test_running_statistics_that_are_kept_wrongly(level):
    class Tracker(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self._gain = gain
            self.register_buffer("mean", torch.zeros(8))

        def forward(self, x):
            self.mean.numpy()[:] += self._gain * x.detach().numpy().mean(0)
            return x

    assert apart(*forward(lambda is_target: mlp(track=Tracker(0.9 if is_target else 0.1)), level=level)) == 0
    expect(DIVERGED, at=["track"])


@EVERY_LEVEL
def test_a_last_module_in_numpy(level):
    def build(is_target):
        return mlp(clip=Apply(lambda x: torch.from_numpy(x.detach().numpy().clip(-1 if is_target else 0, 1))))

    assert apart(*forward(build, level=level)) > 0.3
    expect(DIVERGED, at=["clip"])


@EVERY_LEVEL
@pytest.mark.parametrize(
    ("ending", "says"),
    [
        (lambda y, is_target: F.cross_entropy(y, tokens(8, below=8), label_smoothing=0.2 * is_target), "smoothing"),
        (lambda y, is_target: y.softmax(0 if is_target else 1), "dim"),
        (lambda y, is_target: F.mse_loss(y, Y) * (2 if is_target else 3), "constant"),
    ],
)
def test_code_after_the_model_without_gradients(level, ending, says):
    def run(folder, is_target):
        model = mlp()
        with torch.no_grad():
            return record(folder, model, lambda: ending(model(X), is_target), level=level)

    assert apart(*both(run)) > 0
    assert "test_levels.py" in expect(DIVERGED, at=[""], says=says).causes[0].source


@EVERY_LEVEL
def test_a_loss_in_another_spelling_and_a_logged_metric(level):
    def run(folder, is_target):
        model = mlp()

        def step():
            y = model(X)
            if is_target:
                y.detach().abs().max().item()
            ((y - Y).square().mean() if is_target else F.mse_loss(y, Y)).backward()

        record(folder, model, step, level=level)
        return model.fc1.weight.grad

    assert apart(*both(run)) < 1e-5
    expect(CLEAR)


class OwnProduct(nn.Module):
    """It returns float32, whatever it computes in."""

    def __init__(self, product=torch.matmul):
        super().__init__()
        self.weight, self.product = nn.Parameter(data(16, 16) / 4), product

    def forward(self, x):
        return self.product(x, self.weight).float()


@EVERY_LEVEL
def test_a_float32_result_under_autocast(level):
    def run(folder, is_target):
        model = chain(norm=nn.LayerNorm(16), own=OwnProduct(), act=nn.Tanh(), out=nn.Linear(16, 8))
        with torch.autocast("cpu", torch.bfloat16, enabled=is_target):
            return record(folder, model, lambda: model(X), level=level)

    assert apart(*both(run)) < 0.01
    expect(["close"])


def test_one_layer_under_autocast_in_a_float32_run_is_named():
    def build(is_target):
        own = OwnProduct(torch.autocast("cpu", torch.bfloat16, enabled=is_target)(torch.matmul))
        return chain(first=nn.Linear(16, 16), own=own, rest=mlp())

    assert apart(*forward(build, level="L0")) > 1e-4
    expect(DIVERGED, at=["own"], says="rounded to bfloat16 here")


def train(folder, level, task="statistics", scale=1):
    torch.manual_seed(0)
    model = mlp()
    model.fc2.weight.data *= scale
    model.norm.position = nn.Parameter(torch.zeros(1))  # also the name of a frame's own key
    with PrecisionDebugger(dump_path=folder, level=level, task=task, model=model):
        (F.mse_loss(model(X), Y) + model.norm.position.sum()).backward()
    return Path(folder, "step0/rank0/dump.json")


@pytest.mark.parametrize(("level", "is_of_modules"), [("L0", True), ("L1", False)])
def test_data_files_and_table_hold_only_the_levels_own_records(level, is_of_modules):
    path = train("golden", level, "tensor")
    train("target", level, "tensor", scale=1.5)
    dump = json.loads(path.read_text())
    assert {name.startswith("Module.") for name in dump["data"]} == {is_of_modules}
    stacked = {name for names, _ in json.loads(path.with_name("stack.json").read_text()).values() for name in names}
    assert stacked <= dump["data"].keys()
    assert {file.name.startswith("Module.") for file in path.with_name("dump_tensor_data").iterdir()} == {is_of_modules}
    result = compare("target", "golden", output="out", workers=1)
    assert [(cause.module, cause.method) for cause in result.causes] == [("fc2", "tensors")]
    (table,) = Path("out").rglob("compare_result*.csv")
    rows = list(csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines()))
    assert {row["NPU Name"].startswith("Module.") for row in rows} == {is_of_modules}
    assert any(row["Result"] == "error" for row in rows)


def as_released(path):
    """Take out what the released recorder did not write at this level."""
    dump = json.loads(path.read_text())
    del dump["holds"]
    if dump["level"] == "L0":
        frames = {name: body for name, body in dump["frames"].items() if name.startswith("Module.")}
    else:
        keys = ("module", "parent", "source", "settings", "position")
        frames = {name: {key: body[key] for key in keys} for name, body in dump["frames"].items() if "settings" in body}
    path.write_text(json.dumps({**dump, "frames": frames}))


@pytest.mark.parametrize("level", ["L0", "L1"])
@pytest.mark.parametrize("older", ["golden", "target"])
def test_a_dump_without_extra_frames_compares_with_one_that_has_them(level, older):
    newer = "target" if older == "golden" else "golden"
    as_released(train(older, level))
    train(newer, level)
    expect(["identical"])
    train("other", level, scale=1.5)
    expect(DIVERGED, at=["fc2"], says="weight", **{newer: "other"})


@pytest.mark.parametrize(("golden", "target"), [("L0", "L1"), ("L1", "L0"), ("L1", "mix"), ("mix", "L0")])
def test_any_two_levels_compare(golden, target):
    train("golden", golden)
    train("target", target)
    expect(["identical"])
    train("other", target, scale=1.5)
    expect(DIVERGED, at=["fc2"], target="other")
