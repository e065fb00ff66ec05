"""Isolation between two programs, and the layers of plain dumps."""

import json

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import msprobe
from msprobe.pytorch import PrecisionDebugger
from tests.experiment.models import IDS, Renamed, Transformer, distort

SCRIPT = """
import random, sys, numpy, torch
from tests.experiment.models import distort
layers = [torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Tanh(), torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)]
model = torch.nn.Sequential()
for index, layer in enumerate(layers):
    model.add_module(f"{sys.argv[1]}{index}", layer)
if sys.argv[1] == "port":
    distort(distort(model, "port0", 0.8), "port3", 0.001)
x = torch.randn(4, 8) + random.random() + numpy.random.rand()
torch.rand(len(sys.argv[1]))  # dropout would now draw differently
model(x).pow(3).mean().backward()
"""


def record(model, folder, ids=IDS, scale=1.0, **options):
    scaler = torch.amp.GradScaler("cpu", scale, enabled=scale != 1)
    model.zero_grad()
    with PrecisionDebugger(dump_path=folder, model=model.eval(), **{"level": "mix", **options}) as debugger:
        output = model(ids)
        logits = output["logits"] if isinstance(output, dict) else output
        scaler.scale(torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), ids.flatten())).backward()
    debugger.close()
    return folder


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return record(Transformer(), tmp_path_factory.mktemp("golden"), task="tensor")


def named(result):
    return [(cause.module, cause.confirmed) for cause in result.causes]


def test_two_unchanged_scripts_with_a_seed_and_no_dropout(cli, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    common = "run", "--seed", "7", "--no-dropout"
    cli(*common, "--task", "tensor", "-o", "golden", "train.py", "layer")
    cli(*common, "--isolate", "golden", "-o", "target", "train.py", "port")
    done = cli("compare", "-tp", "target", "-gp", "golden", "-o", "result")
    causes = json.loads((tmp_path / "result" / "verdict.json").read_text())["causes"]
    assert [(cause["module"], cause["confirmed"]) for cause in causes] == [("port0", True), ("port3", True)]
    assert "confirmed" in done.stdout
    assert (tmp_path / "result" / "layers.csv").read_text().splitlines()[1].startswith("port0,")


@pytest.mark.parametrize("level", ["mix", "L0"])
def test_a_healthy_port_is_close_and_its_faults_are_confirmed(golden, tmp_path, level):
    def compare(target):
        return msprobe.compare(record(target, tmp_path, isolate=golden, level=level), golden)

    port = Renamed()
    msprobe.copy_weights(port, Transformer(), IDS)
    assert compare(port).verdict == "close"
    assert compare(Transformer().bfloat16()).verdict == "close"
    faulty = distort(distort(port, "stack.0.before", 0.5), "stack.1.grow", 0.002)
    assert named(compare(faulty)) == [("stack.0.before", True), ("stack.1.grow", True)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_and_a_loss_scale_are_no_faults(golden, tmp_path, reentrant):
    target = distort(Transformer(), "blocks.0.attention.q", 0.01)
    for block in target.blocks:
        block.forward = lambda *args, forward=block.forward: checkpoint(forward, *args, use_reentrant=reentrant)
    result = msprobe.compare(record(target, tmp_path, isolate=golden, scale=1024.0), golden)
    assert named(result) == [("blocks.0.attention.q", True)]


def test_other_input_data_is_replaced_and_is_no_all_clear(golden, tmp_path):
    result = msprobe.compare(record(Transformer(), tmp_path, IDS.flip(1), isolate=golden), golden)
    assert {cause.module for cause in result.causes} == {""} and "input" in result.causes[0].message


def test_an_isolated_dump_without_its_measurements_is_inconclusive(golden, tmp_path):
    next(record(Transformer(), tmp_path, isolate=golden).glob("*/*/isolation.json")).unlink()
    result = msprobe.compare(tmp_path, golden)
    assert result.verdict == "inconclusive" and "isolation.json" in str(result)


def test_bad_input_is_named(golden, tmp_path):
    statistics = record(Transformer(1), tmp_path / "statistics")
    for message, options in (
        ("no tensors to give to Transformer.*--task tensor", {"isolate": statistics}),
        (r"Transformer has an input of shape \[1, 12\], and the golden one has \[2, 12\]", {"ids": IDS[:1]}),
        ("must be L0 or mix", {"level": "L1"}),
        ("both read and recorded into", {"folder": golden}),
    ):
        with pytest.raises(msprobe.MsprobeError, match=message):
            record(Transformer(), **{"folder": tmp_path / "target", "isolate": golden, **options})


def test_the_layers_of_plain_dumps_are_an_estimate_and_say_so(golden, tmp_path):
    target = distort(distort(Transformer(), "blocks.0.mlp.0", 0.02), "blocks.1.attention.v", 0.1)
    layers = msprobe.compare(record(target, tmp_path), golden).layers()
    assert list(layers.module[:2]) == ["blocks.1.attention.v", "blocks.0.mlp.0"] and set(layers.basis) == {"estimated"}
    assert list(layers.own_error[:2]) == pytest.approx([0.1, 0.02], rel=0.4)
