import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.long_runs.training import FAULTS, Training, train
from msprobe import compare
from msprobe.pytorch import PrecisionDebugger
from msprobe_core.dump.trace import GRADIENT, UPDATE, TraceReader, trace_file
from msprobe_core.errors import MsprobeError
from tests.long_runs.runs import Run

STORED = Path(__file__).parent.parent / "data" / "traces"


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return Run().trace(tmp_path_factory.mktemp("golden"))


def first_cause(target, golden):
    cause = compare(target, golden).causes[0]
    return cause.step, cause.rule, cause.module


def test_a_trace_holds_what_the_step_did_and_changes_no_bit(tmp_path):
    plain, traced = Run(), Run()
    plain.step(0)
    before = plain.model.head.weight.detach().clone()
    plain.step(1)
    reader = TraceReader(trace_file(traced.trace(tmp_path, range(2)), 0))
    step = reader.read(1)
    reader.close()
    assert all(map(torch.equal, plain.model.parameters(), traced.model.parameters()))
    head = step.readings[[weight.name for weight in step.header.weights].index("head.weight")]
    assert head[GRADIENT, -1] == pytest.approx(plain.model.head.weight.grad.norm().item(), rel=1e-6)
    assert head[UPDATE, -1] == pytest.approx((plain.model.head.weight - before).norm().item(), rel=0.6)
    assert step.header.states == ["exp_avg", "exp_avg_sq"] and step.held.settings[0]["step"] == 1
    assert len(step.held.readings) == 340 * 5 and 0.5 < step.held.loss < 3


def test_healthy_pairs(tmp_path, golden):
    assert compare(Run().trace(tmp_path / "same"), golden).verdict == "identical"
    close = compare(Run(reorders=True).trace(tmp_path / "reordered"), golden)
    assert close.verdict == "close" and "msprobe run --step 0 " in str(close)
    assert compare(tmp_path / "reordered", golden, exact=True).verdict == "diverged"
    assert [doubt.reason for doubt in compare(golden, golden).doubts] == ["same_dump"]


CHANGES = {
    "batch": (lambda run: run.ids[0].fill_(4900), "input_data", ""),
    "rate": (lambda run: run.optimizer.param_groups[0].update(lr=1.01e-3), "optimizer_setting", ""),
    "lost state": (lambda run: run.optimizer.state.clear(), "optimizer_state", ""),
    "one moment": (lambda run: run.optimizer.state[run.model.head.bias]["exp_avg"].mul_(2), "optimizer_state", "head"),
    "kernel": (lambda run: setattr(run.model, "gain", 1.05), "loss", ""),
    "gradient": (lambda run: run.model.hidden.bias.register_hook(lambda g: 1.02 * g), "received_gradient", "hidden"),
    "nan": (lambda run: run.model.head.bias.register_hook(lambda g: g * torch.nan), "received_gradient", "head"),
    "weight": (lambda run: run.model.hidden.weight.data.mul_(1.001), "weight", "hidden"),
    "update": (
        lambda run: run.optimizer.register_step_post_hook(lambda *_: run.model.head.weight.data.add_(1e-4)),
        "weight_update",
        "head",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_departs_first_is_named_at_its_step(tmp_path, golden, name):
    change, rule, module = CHANGES[name]
    assert first_cause(Run(reorders=True).trace(tmp_path, changes={7: change}), golden) == (7, rule, module)


def test_faults_stand_out_of_bfloat16(tmp_path):
    def traced(name, **options):
        train(Training("decoder", "autocast", steps=20, **options), tmp_path / name)
        return tmp_path / name

    golden = traced("golden")
    assert compare(traced("healthy", is_target=True), golden).verdict == "close"
    for fault in ("gradient", "kernel"):
        step, rule, _ = first_cause(traced(fault, is_target=True, fault=fault, fault_step=15), golden)
        assert step == 15 and rule in FAULTS[fault]


def test_a_small_jump_behind_a_relu_is_a_doubt_if_it_stays(tmp_path):
    def trace(name, faulty_steps):
        run = Run(reorders=bool(faulty_steps))
        run.model.hidden.register_forward_hook(lambda module, inputs, output: output.relu())
        numbers = iter(range(16))
        run.model.hidden.weight.register_hook(
            lambda gradient: gradient * (1.05 if next(numbers) in faulty_steps else 1)
        )
        return run.trace(tmp_path / name, range(16))

    golden = trace("golden", ())
    assert compare(trace("once", [7]), golden).verdict == "close"
    assert [(d.reason, d.step) for d in compare(trace("stays", range(7, 16)), golden).doubts] == [("lasting_jump", 7)]


@pytest.mark.parametrize("keeps_state", [True, False])
def test_a_resumed_run_finds_its_place_by_its_weights(tmp_path, golden, keeps_state):
    run = Run()
    for number in range(5):
        run.step(number)
    if not keeps_state:
        run.optimizer.state.clear()
    result = compare(run.trace(tmp_path, range(5, 12)), golden)
    assert result.details.trace.golden_offset == 5 and compare(golden, tmp_path).details.trace.golden_offset == -5
    if keeps_state:
        assert result.verdict == "identical"
    else:
        assert (result.causes[0].step, result.causes[0].rule) == (0, "optimizer_state")
        assert "--step 0 -o target_step" in str(result) and "--step 5 -o golden_step" in str(result)


def test_a_trace_that_is_cut_anywhere_is_read_as_far_as_it_is_whole(tmp_path, golden):
    cut, whole = trace_file(shutil.copytree(golden, tmp_path / "cut"), 0), trace_file(golden, 0).read_bytes()
    for size in np.random.default_rng(0).integers(len(whole) // 4, len(whole) - 20, 5):
        cut.write_bytes(whole[:size])
        result = compare(tmp_path / "cut", golden)
        assert [doubt.reason for doubt in result.doubts] == ["missing_steps"] and not result.causes
        assert compare(tmp_path / "cut", golden, steps="0-1").verdict == "identical"
    both_cut = shutil.copytree(tmp_path / "cut", tmp_path / "other")
    assert [doubt.reason for doubt in compare(tmp_path / "cut", both_cut).doubts] == ["unfinished_run"]
    cut.write_bytes(whole[:-100] + b"\xff" * 50 + whole[-50:])
    with pytest.raises(MsprobeError, match="is damaged at byte"):
        compare(tmp_path / "cut", golden)


def test_runs_that_rounding_has_parted_are_clean_up_to_a_step(tmp_path):
    def trace(name, nudge):
        """The weight follows the logistic map, which doubles an error in each step."""
        model = nn.Linear(1, 32, bias=False)
        model.weight.data = torch.linspace(0.1, 0.9, 32)[:, None] + nudge
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        debugger = PrecisionDebugger(task="trace", dump_path=tmp_path / name, model=model)
        for _ in range(60):
            with debugger:
                weight = model(torch.ones(1))
                (1.3 * weight**3 - 1.45 * weight**2).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        debugger.close()
        return tmp_path / name

    result = compare(trace("target", 1e-7), trace("golden", 0))
    assert not result.causes and [doubt.reason for doubt in result.doubts] == ["parted_by_rounding"]
    assert 15 < result.details.trace.clean_until < 55 and "one checkpoint" in str(result)


def test_a_program_without_an_optimizer_is_not_cleared(tmp_path):
    for name in ("target", "golden"):
        model = Run().model
        with PrecisionDebugger(task="trace", dump_path=tmp_path / name, model=model) as debugger:
            model(torch.ones(1, 2, dtype=torch.long))
        debugger.close()
    assert [doubt.reason for doubt in compare(tmp_path / "target", tmp_path / "golden").doubts] == ["no_update"]


def test_a_loss_scale_is_divided_out(tmp_path, golden):
    run, scaler = Run(), torch.amp.GradScaler("cpu", init_scale=1024)
    debugger = PrecisionDebugger(task="trace", dump_path=tmp_path, model=run.model)
    for number in range(12):
        ids = torch.randint(4900, 4950, (8, 6), generator=torch.Generator().manual_seed(number))
        with debugger:
            run.optimizer.zero_grad()
            scaler.scale(nn.functional.cross_entropy(run.model(ids), torch.arange(8) % 4)).backward()
            scaler.step(run.optimizer)
            scaler.update()
    debugger.close()
    assert compare(tmp_path, golden).verdict == "identical"


def test_token_ids_leave_only_a_checksum(golden):
    reader = TraceReader(trace_file(golden, 0))
    (ids,) = reader.read(0).held.batch
    reader.close()
    assert (ids.shape, ids.reading) == ((8, 6), b"") and ids.checksum < 2**32


def test_a_trace_and_a_dump_do_not_mix(tmp_path, golden):
    run = Run()
    run.trace(tmp_path, range(1))
    with PrecisionDebugger(dump_path=tmp_path, level="L0", model=run.model) as debugger:
        run.step(1)
    debugger.close()
    assert list(tmp_path.glob("earlier/*/trace/rank0/trace.bin"))
    with pytest.raises(MsprobeError, match=r"is a trace and .* is not"):
        compare(tmp_path, golden)


def test_the_stored_traces_keep_their_verdict(tmp_path):
    compare(STORED / "target", STORED / "golden", tmp_path)
    verdict = json.loads((tmp_path / "verdict.json").read_text())
    assert [(cause["step"], cause["module"]) for cause in verdict["causes"]] == [(4, "hidden")]
    assert verdict["trace"]["clean_until"] == 3 and "Step 4" in (tmp_path / "report.html").read_text()
    assert compare(Run().trace(tmp_path / "new", range(6)), STORED / "golden")


def test_the_stated_error_of_an_unusually_small_gradient_is_a_share_of_its_own_norm(tmp_path):
    def scaled(name, factor):
        changes = {8: lambda run: run.model.hidden.bias.register_hook(lambda gradient: factor * gradient)}
        return Run().trace(tmp_path / name, changes=changes)

    cause = compare(scaled("target", 0.2), scaled("golden", 0.1)).causes[0]
    assert cause.output_error == pytest.approx(0.5, rel=0.4)
    assert "its error is about" in cause.message
