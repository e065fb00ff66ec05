"""Batches that one process divides or orders differently."""

import json

import pytest
import torch
from torch import nn

from msprobe import compare
from msprobe.pytorch import PrecisionDebugger

SAMPLES = torch.randn(6, 5, 8, generator=torch.Generator().manual_seed(0))


def train(
    folder,
    batches,
    *,
    level="L0",
    task="statistics",
    steps=1,
    scale=1.0,
    learns=True,
    gain=1.0,
    divisor=240,
):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 4))
    model[2].register_forward_hook(lambda _, __, output: output * gain)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.5), torch.amp.GradScaler("cpu", scale, enabled=scale != 1)
    debugger = PrecisionDebugger(dump_path=str(folder), level=level, task=task, model=model)
    for _ in range(steps):
        with debugger, torch.set_grad_enabled(learns is not None):
            optimizer.zero_grad()
            for batch in batches:
                loss = model(batch).square().sum() / divisor
                if learns:
                    scaler.scale(loss).backward()
            if learns:
                scaler.step(optimizer)
                scaler.update()
    return folder


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return train(tmp_path_factory.mktemp("golden"), [SAMPLES], level="mix", steps=2)


@pytest.mark.parametrize(
    ("batches", "options", "layout"),
    [
        ([SAMPLES.flip(0)], {}, "one process, with its tokens in other places"),
        ([SAMPLES.flip(0)], {"scale": 1024.0}, "one process, with its tokens in other places"),
        (SAMPLES.split([1, 5]), {"level": "mix"}, "one process (2 micro-batches)"),
        (SAMPLES.split(2), {"scale": 1024.0}, "one process (3 micro-batches)"),
    ],
)
def test_the_same_samples_are_close(batches, options, layout, golden, tmp_path):
    result = compare(train(tmp_path, batches, steps=2, **options), golden)
    assert (result.verdict, result.details.layout.description) == ("close", f"{layout}, against one process")
    assert result.details.results.keys() == {"outputs", "gradients", "update"}


def test_samples_may_stand_on_the_second_axis(tmp_path):
    ids = torch.randint(50, (7, 4), generator=torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 8), nn.TransformerEncoderLayer(8, 2, 16, 0.0))
    for name, batches in (("target", [ids[:, ::2], ids[:, 1::2]]), ("golden", [ids])):
        with PrecisionDebugger(dump_path=str(tmp_path / name), level="L0", model=model):
            for batch in batches:
                model(batch)
    assert compare(tmp_path / "target", tmp_path / "golden").verdict in ("identical", "close")


def test_an_undivided_loss_is_found_though_each_batch_may_have_a_factor(golden, tmp_path):
    cause = compare(train(tmp_path, SAMPLES.split(2), divisor=80), golden).causes[0]
    assert (cause.rule, cause.step, cause.evidence["factor"]) == ("sum_for_mean", 0, 3)
    assert "test_one_process.py:" in cause.source


def test_runs_of_one_shape_with_other_data_are_compared_as_they_are(golden, tmp_path):
    result = compare(train(tmp_path, [torch.cat([SAMPLES[:5], -SAMPLES[5:]])], steps=2), golden)
    assert (result.verdict, result.details.layout) == ("diverged", None)


@pytest.mark.parametrize(
    ("batches", "options", "note"),
    [
        (SAMPLES[:4].split(2), {"steps": 2}, "only the golden run has 10 of its tokens"),
        ((-SAMPLES).split(2), {"steps": 2}, "no input in common"),
        (SAMPLES.split(2), {}, "only the golden run has step 1"),
    ],
)
def test_other_work_is_inconclusive(batches, options, note, golden, tmp_path):
    result = compare(train(tmp_path, batches, **options), golden, steps=() if not options else 0)
    assert result.verdict == "inconclusive"
    assert note in result.details.notes[0]


@pytest.mark.parametrize(("learns", "verdict"), [(None, ("identical", "close")), (False, ("inconclusive",))])
def test_only_inference_needs_no_backward_pass(learns, verdict, golden, tmp_path):
    assert compare(train(tmp_path, SAMPLES.split(2), learns=learns), golden, steps=0).verdict in verdict


def test_older_tensor_dumps_need_no_sketches(golden, tmp_path):
    rank = train(tmp_path, SAMPLES.split(2), task="tensor") / "step0/rank0"
    (rank / "sketches.bin").unlink()
    without = json.loads(
        (rank / "dump.json").read_text(), object_hook=lambda entry: entry.pop("sketch", 0) * 0 or entry
    )
    (rank / "dump.json").write_text(json.dumps(without))
    assert compare(tmp_path, golden, steps=0).verdict == "close"


def test_a_second_golden_run_measures_the_noise(golden, tmp_path):
    target = train(tmp_path / "target", SAMPLES.split(2), learns=None, gain=1.01)
    noise = train(tmp_path / "noise", [SAMPLES], learns=None, gain=1.02)
    assert compare(target, golden, steps=0).verdict == "diverged"
    assert compare(target, golden, steps=0, noise=noise).verdict == "close"
    doubled = train(tmp_path / "doubled", SAMPLES.split(2), learns=None, divisor=120)
    assert not compare(doubled, golden, steps=0, noise=noise)


class WithLoss(nn.Linear):
    def forward(self, x, columns):
        return (y := super().forward(x)).square().mean(), y[..., :columns], y.tanh()


@pytest.mark.parametrize(
    ("columns", "agrees", "note"), [(4, True, "only its range was compared"), (3, False, "could not be assembled")]
)
def test_the_main_output_must_be_compared(columns, agrees, note, tmp_path):
    model = WithLoss(8, 4)
    for name, batches, width in (("target", SAMPLES.split(3), columns), ("golden", [SAMPLES], 4)):
        with torch.no_grad(), PrecisionDebugger(dump_path=str(tmp_path / name), level="L0", model=model):
            for batch in batches:
                model(batch, width)
    result = compare(tmp_path / "target", tmp_path / "golden")
    assert result.verdict in (("identical", "close") if agrees else ("inconclusive",))
    assert note in result.details.notes[0]


IDS = torch.arange(10, 46).view(4, 9)


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("rows", [2, 4])
@pytest.mark.parametrize("ids", [IDS[:, :8].flip(1), IDS[:, :8].roll(4, 1), IDS[:, 1:], IDS[:, [*range(7), 8]]])
def test_tokens_that_move_within_their_sequence_are_other_data(ids, rows, parts, tmp_path):
    """The model takes each token by itself, so its values agree wherever a token stands."""
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8))
    for name, batches in (("target", ids[:rows].chunk(parts)), ("golden", [IDS[:rows, :8]])):
        with torch.no_grad(), PrecisionDebugger(dump_path=str(tmp_path / name), level="L0", model=model):
            for batch in batches:
                model(batch)
    assert compare(tmp_path / "target", tmp_path / "golden").verdict == ("diverged" if parts == 1 else "inconclusive")


def evaluate(folder, compute):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))
    with torch.no_grad(), PrecisionDebugger(dump_path=str(folder), level="mix", model=model):
        compute(model)
    return folder


def loss(model, ids, **options):
    return nn.functional.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), **options)


@pytest.mark.parametrize(
    ("target", "golden", "reason"),
    [
        (lambda m: m(IDS[:, :-1]), lambda m: m(IDS), "other_tokens"),
        (lambda m: m(IDS[:, :-1]).sum(1), lambda m: m(IDS).sum(1), "result_differs"),
        (lambda m: m(IDS[:, :-1]).square().sum(), lambda m: m(IDS)[:, :-1].square().sum(), None),
        (lambda m: sum(loss(m, ids) for ids in IDS.chunk(2)), lambda m: loss(m, IDS), "result_differs"),
        (lambda m: sum(loss(m, ids) for ids in IDS.chunk(2)) / 2, lambda m: loss(m, IDS), None),
        (lambda m: [loss(m, ids).item() for ids in IDS.split(3)], lambda m: loss(m, IDS), None),
        (lambda m: [loss(m, ids, reduction="sum") for ids in IDS.chunk(2)], lambda m: loss(m, IDS), "result_differs"),
        (lambda m: [m(ids).softmax(-1) for ids in IDS.chunk(2)], lambda m: m(IDS).softmax(-1), None),
        (lambda m: [m(ids).softmax(1) for ids in IDS.chunk(2)], lambda m: m(IDS).softmax(-1), "result_differs"),
        (lambda m: [m(ids) for ids in IDS.chunk(2)], lambda m: m(IDS).softmax(-1), "unpaired_result"),
    ],
)
def test_what_an_evaluation_computes_from_the_outputs_counts(target, golden, reason, tmp_path):
    result = compare(evaluate(tmp_path / "target", target), evaluate(tmp_path / "golden", golden))
    assert (bool(result), [doubt.reason for doubt in result.doubts[:1]]) == (reason is None, [reason] if reason else [])
