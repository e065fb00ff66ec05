"""The debugger's methods, and what each option of the configuration selects."""

import json
import math
import os
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

from msprobe import MsprobeError
from msprobe.pytorch import PrecisionDebugger, module_dump, module_dump_end, seed_all
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from tests.pytorch.models import Lambda, Tiny, train_tiny


def record_tiny(run):
    model = Tiny()
    with run.step(model):
        train_tiny(model)
    return run


def steps(path):
    return [location.step for location in find_dumps(path)]


def files(run):
    return sorted(file.stem for file in run.dump().folder.glob("dump_tensor_data/*"))


def test_context_manager_with_yaml(tmp_path):
    config, model = tmp_path / "config.yaml", Tiny()
    config.write_text(f"dump_path: {tmp_path / 'dump'}\nlevel: l0\nstep: 1-2\n")
    debugger = PrecisionDebugger(config, model=model)
    for _ in range(2):
        with debugger:
            train_tiny(model)
    with pytest.raises(KeyError), debugger:
        raise KeyError
    debugger.close()
    whole, cut = (read_dump(location.path) for location in find_dumps(tmp_path / "dump"))
    assert {call.kind for call in whole.listed} == {"module", "parameters_grad"}
    assert (steps(tmp_path / "dump"), whole.problems, cut.problems) == ([1, 2], [], ["the step was interrupted"])


def test_older_constructor_and_calls_on_the_class(tmp_path):
    model = Tiny()
    PrecisionDebugger(None, "statistics", str(tmp_path), "L0", model, [7])
    PrecisionDebugger.set_init_step(7)
    for _ in range(2):  # a step may be paused
        PrecisionDebugger.start(rank_id=3)
        train_tiny(model)
        PrecisionDebugger.forward_backward_dump_end()
        train_tiny(model)
    PrecisionDebugger.step()
    PrecisionDebugger.close()
    calls = read_dump(tmp_path / "step7/rank3/dump.json").calls
    assert [call.number for call in calls if call.op == "Linear" and not call.is_backward] == [0, 1]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: PrecisionDebugger(level="mxi"), "Did you mean 'mix'"),
        (lambda: PrecisionDebugger("absent.json"), "Cannot read /.*absent.json"),
        (lambda: PrecisionDebugger().start("model"), "must be a pytorch module or a list of them, not str"),
        (lambda: PrecisionDebugger().start(token_range=[2, 1]), r"token_range must be \[first, last\]"),
        (lambda: PrecisionDebugger().register_custom_api(math, "sqr"), "Did you mean 'sqrt'"),
        (lambda: PrecisionDebugger(level="L2").start(), "the full name of one API record"),
        (lambda: seed_all(-1), "from 0 to 2"),
    ],
)
def test_mistakes_get_a_clear_message(tmp_path, monkeypatch, mistake, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MsprobeError, match=message):
        mistake()


def test_level_l2_says_what_it_needs(recording):
    with pytest.raises(MsprobeError, match=r"Ascend NPU.*use level L1 or mix"):
        recording(level="L2", task="tensor", tensor={"list": ["Torch.relu.0.forward"]}).debugger.start()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"list": ["relu"]}, "Torch.relu.0.forward Torch.relu.0.backward"),
        ({"list": ["Module.fc"], "data_mode": ["forward"]}, "Functional.linear.0.forward Module.fc.Linear.forward.0"),
        (
            {"scope": ["Torch.relu.0.forward", "Module.fc.Linear.forward.0"], "list": ["relu", "mse"]},
            "Torch.relu.0.forward Torch.relu.0.backward",
        ),
        (
            {"scope": ["Functional.mse_loss.0.forward", "Functional.mse_loss.0.backward"]},
            "Functional.mse_loss.0.forward Functional.mse_loss.0.backward",
        ),
        ({"list": ["relu"], "data_mode": ["backward"]}, "Torch.relu.0.backward"),
    ],
)
def test_scope_list_and_direction(recording, options, expected):
    assert list(record_tiny(recording(statistics=options)).calls()) == expected.split()


def test_data_mode_keeps_one_side(recording):
    calls = record_tiny(recording(statistics={"data_mode": ["output"]})).calls().values()
    assert {leaf.section for call in calls for leaf in call.leaves} == {"output"}


@pytest.mark.parametrize(
    ("risk_level", "expected"),
    [("FOCUS", "conv2d layer_norm relu linear mse_loss"), ("CORE", "conv2d layer_norm linear")],
)
def test_risk_level(recording, risk_level, expected):
    calls = record_tiny(recording(level="L1", risk_level=risk_level)).calls().values()
    assert [call.op for call in calls if not call.is_backward and call.op != "from_numpy"] == expected.split()


def test_tensor_list_and_extra_info(recording):
    run = record_tiny(recording(extra_info=False, async_dump=True, statistics={"tensor_list": ["relu.0.forward"]}))
    assert files(run) == ["Torch.relu.0.forward.input.0", "Torch.relu.0.forward.output.0"]
    names = sorted(path.name for path in run.dump().folder.iterdir())
    assert names == ["dump.json", "dump_tensor_data", "index.bin", "sketches.bin"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"statistics": {"list": ["layernrom"]}}, "`list` entry 'layernrom' matched no call. Did you mean 'LayerNorm'"),
        ({"statistics": {"scope": ["Torch.relu.1.forward"] * 2}}, "Did you mean 'Torch.relu.0.forward'"),
        ({"step": [4]}, "nothing was recorded: `step` is 4, and the run had steps 0 to 0"),
        ({"step": [0, "4-5"]}, "`step` 4-5 never came"),
        ({"rank": [2]}, "nothing was recorded: `rank` is 2, and the run had ranks 0 to 0"),
    ],
)
def test_what_matched_nothing_is_reported(recording, caplog, config, message):
    record_tiny(recording(**config)).debugger.close()
    assert message in caplog.text


def test_overflow_check_keeps_the_first_calls(recording):
    with recording(task="overflow_check", overflow_check={"overflow_nums": 2}).step() as run:
        torch.zeros(2).cos().sub_(1).log_().neg().abs()
    assert list(run.calls()) == ["Tensor.log_.0.forward", "Tensor.neg.0.forward"]
    assert run.tensor("Tensor.log_.0.forward.input.0").tolist() == [0, 0]


def test_bench_path_saves_the_first_call_that_departs(recording):
    def record(run, slope):
        model = nn.Sequential(nn.Tanh(), nn.LeakyReLU(slope), nn.Sigmoid())
        with run.step(model):
            model(-torch.ones(2))
        return run

    bench = record(recording(level="L0", statistics={"summary_mode": "md5"}), 0.1)
    run = record(
        recording(level="L0", task="tensor", tensor={"summary_mode": "md5", "bench_path": str(bench.path)}), 0.2
    )
    assert files(run) == ["Module.1.LeakyReLU.forward.0.input.0", "Module.1.LeakyReLU.forward.0.output.0"]


def test_each_content_is_stored_once_also_across_steps(recording):
    run = record_tiny(record_tiny(recording(task="tensor")))
    saved = list(run.path.glob("step*/rank0/dump_tensor_data/*"))
    assert len({file.stat().st_ino for file in saved}) == len({file.read_bytes() for file in saved}) < len(saved) / 4
    (run.path / "step1").rename(run.path / "moved")
    assert record_tiny(run).tensor("Torch.relu.0.forward.output.0").shape == (2, 8)


def test_a_step_that_comes_again_does_not_overwrite_the_first(recording):
    run = record_tiny(recording(task="tensor"))
    run.debugger.set_init_step(0)
    with run.step():
        torch.ones(1)
    assert files(run) == ["Torch.ones.0.forward.output.0"]
    assert steps(next(run.path.glob("earlier/*"))) == [0]


def test_dump_enable_is_reloaded(recording, caplog):
    run = recording(dump_enable=False)
    config = json.loads(run.config.read_text())
    for number, text in enumerate(
        [json.dumps(config), json.dumps(config | {"dump_enable": True}), "{", json.dumps(config)]
    ):
        run.config.write_text(text)
        os.utime(run.config, (number, number))
        record_tiny(run)
    assert steps(run.path) == [1, 2]
    assert "keeping the earlier configuration" in caplog.text


def test_enable_dataloader(recording):
    run, model = recording(enable_dataloader=True, step=[1, 3]), nn.Linear(1, 1)
    for _ in range(2):
        for batch in torch.utils.data.DataLoader(torch.tensor([[0.0], [7.0]])):
            model(batch)
    assert steps(run.path) == [1, 3]
    assert run.calls()["Functional.linear.0.forward"].leaves[0].entry["Max"] == 7


def test_list_of_models_and_token_range(recording):
    models = [nn.Sequential(nn.Linear(1, 1)), nn.Sequential(nn.Tanh())]
    with recording(level="L0").step(models) as run:
        models[1](models[0](torch.ones(1)))
    assert list(run.calls()) == ["Module.0.0.Linear.forward.0", "Module.1.0.Tanh.forward.0"]
    with recording(level="L1").step(models[1], token_range=[1, 2]) as run:
        for token in range(5):
            models[1](torch.full((1,), token))
    assert [call.leaves[0].entry["Max"] for call in run.calls().values()] == [1, 2]


def test_a_model_entered_by_another_method_is_found_whole(recording):
    class Generator(nn.Module):
        def generate(self, x):
            return self.decoder(self.encoder(x))

    model = Generator()
    model.encoder, model.decoder = nn.Linear(1, 1), nn.Linear(1, 1)
    with recording(level="L0").step() as run:
        model.generate(torch.ones(1))
    assert [call.module for call in run.calls().values()] == ["encoder", "decoder"]


def test_custom_api(recording):
    library = types.ModuleType("library")
    library.swish = original = lambda x, beta=1.0: x * torch.sigmoid(beta * x)
    run, x = recording(), torch.ones(1, requires_grad=True)
    run.debugger.register_custom_api(library, "swish")
    swish = library.swish
    with run.step():
        swish(x).backward()
    assert list(run.calls()) == ["library.swish.0.forward", "library.swish.0.backward"]
    run.debugger.restore_custom_api(library, "swish")
    assert library.swish is original


def test_module_dump(recording):
    def forward(self, x):
        module_dump(self.inner, "suspect")
        x = self.inner(x)
        module_dump_end()
        return x.cos()

    model = Lambda(forward, inner=nn.Sequential(nn.Tanh()))
    with recording(level="L1").step(model) as run:
        model(torch.ones((), requires_grad=True)).backward()
    names = "Module.suspect.Sequential.forward.0 Tensor.cos.0.forward Tensor.cos.0.backward"
    assert list(run.calls())[1:] == [*names.split(), "Module.suspect.Sequential.backward.0"]


def test_seed_all(recording):
    def draws():
        return torch.rand(1).item(), torch.zeros(1).normal_().item(), random.random(), np.random.rand()

    ones, attend = torch.ones(1, 9, 9), lambda x, p: nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=p)
    try:
        seed_all(5, mode=False, rm_dropout=True, is_enhanced=True)
        assert draws() == draws()
        with recording().step() as run:
            dropped, attended = nn.Dropout(0.9)(ones), attend(ones, 0.9)
        assert torch.equal(dropped, ones) and torch.equal(attended, attend(ones, 0.0))
        assert [call.prefix for call in run.calls().values()] == ["Functional"] * 2
    finally:
        seed_all(5)
    first = draws()
    assert draws() != first and not torch.equal(nn.Dropout(0.9)(ones), ones)
    seed_all(5)
    assert draws() == first
