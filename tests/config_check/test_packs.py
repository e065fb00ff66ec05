import json
import random
import sys
import zipfile

import numpy as np
import openpyxl
import pytest
import torch

from msprobe.core.config_check import ConfigChecker
from msprobe_core.cli import main
from msprobe_core.config_check import pack as packs
from msprobe_core.config_check.scripts import read_hyperparameters

TOKEN = "s3cr3t-value-0123456789"
BATCH = torch.arange(12.0).reshape(4, 3)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setattr(packs, "installed_packages", lambda: "torch=2.10\n")  # listing them takes a third of a second


def train(name, seed=0, batch=BATCH, flags="--lr 1e-4", draws=1):
    (script := packs.Path(f"{name}.sh")).write_text(f"python train.py {flags}\n")
    ConfigChecker.apply_patches("pytorch")
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    random.seed(seed)
    for _ in range(draws):
        np.random.rand()
    checker = ConfigChecker(model, [script], f"{name}.zip")
    for _ in range(2):
        model(batch)
    checker.close()


def check(capsys, status):
    assert main(["config_check", "-c", "a.zip", "b.zip", "-o", "out", "--check"]) == status
    printed = capsys.readouterr()
    return printed.out + printed.err


def sheet(name):
    return list(openpyxl.load_workbook("out/result.xlsx")[name].values)[1:]


def test_equal_runs_pass_however_they_are_spelt(capsys, monkeypatch):
    train("a", flags="--lr 1e-4 --betas 0.9 0.95 --fused True --log-interval 1")
    monkeypatch.setenv("HCCL_DETERMINISTIC", "0")
    for _ in range(2):  # packing again replaces
        train("b", flags="--learning_rate=0.0001 --betas=[0.90,0.95] --fused --log-interval 5")
    said = check(capsys, 0)
    assert "Other differences: 1\n  hyperparameters: log-interval is 1 in bench and 5 in cmp" in said
    assert dict(sheet("summary")) == dict.fromkeys(["env", "pip", "dataset", "weights", "random"], "pass") | {
        "hyperparameters": "error"
    }
    assert sheet("dataset")[1] == (1, 0, "args.0", True, 0, 0, 0, 0)
    names = zipfile.ZipFile("b.zip").namelist()
    assert len(names) == len(set(names))


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"seed": 7}, "random.seed is 0 in bench and 7 in cmp"),
        ({"batch": BATCH[[1, 0, 2, 3]]}, "args.0 has the same statistics, but its elements differ or are in another"),
        ({"batch": BATCH[:2]}, "has the shape [4, 3] in bench and [2, 3] in cmp"),
        ({"flags": "--lr=2"}, "lr is 1e-4 in bench and 2 in cmp"),
        ({"draws": 2}, "calls np.random.rand 1 times in bench and 2 times in cmp"),
    ],
)
def test_a_difference_is_found_alone(capsys, change, line):
    train("a"), train("b", **change)
    said = check(capsys, 1)
    assert "can change the numbers: 1\n" in said and line in said


@pytest.mark.parametrize("flags", [("--bf16", "--fp32"), ("--tensor-parallel-size 2", "--expert-parallel-size 2")])
def test_other_settings_with_equal_values_do_not_pass(capsys, flags):
    train("a", flags=flags[0]), train("b", flags=flags[1])
    check(capsys, 1)


def test_variables_pair_across_devices(capsys, monkeypatch):
    for name, variables in {"a": {"NCCL_ALGO": "Ring", "NVIDIA_TF32_OVERRIDE": "0"}, "b": {"HCCL_ALGO": "x"}}.items():
        with monkeypatch.context() as patch:
            for item in variables.items():
                patch.setenv(*item)
            assert main(["config_check", "-d", "-o", f"{name}.zip"]) == 0
    check(capsys, 1)
    assert sorted(sheet("env")) == [
        ("NCCL_ALGO", "HCCL_ALGO", "Ring", "x", "error"),
        ("NVIDIA_TF32_OVERRIDE", "NVIDIA_TF32_OVERRIDE", "0", None, "warning"),
    ]


def test_a_token_is_in_no_file_that_is_written(capsys, monkeypatch, tmp_path):
    for name in ("HF_TOKEN", "NCCL_SECRET"):
        monkeypatch.setenv(name, TOKEN)
    monkeypatch.setenv("UNREMARKABLE", "other-" + TOKEN[::-1])
    monkeypatch.setattr(sys, "argv", ["train.py", "--note", TOKEN, "--wandb-api-key", TOKEN[::-1], "--pad_token", "x"])
    train("a", flags=f"--a $HF_TOKEN --b $UNREMARKABLE --url https://me:{TOKEN[::-1]}@host/data")
    with zipfile.ZipFile("b.zip", "w") as archive:  # as mindstudio-probe packs
        archive.writestr("env", json.dumps({"MY_PASS": TOKEN[::-1], "NCCL_ALGO": "Tree"}))
        archive.writestr("hyperparameters/hyperparameters_static.json", json.dumps({"hf_token": TOKEN[::-1]}))
    written = [
        check(capsys, 1).encode(),
        *(path.read_bytes() for path in tmp_path.glob("out/*/**/*") if path.is_file()),
    ]
    for archive in map(zipfile.ZipFile, ("a.zip", "out/result.xlsx")):
        written += map(archive.read, archive.namelist())
    everything = b"".join(written)
    assert b'"pad_token": "x"' in everything and b"Tree" in everything
    assert TOKEN.encode() not in everything and TOKEN[::-1].encode() not in everything


def test_ranks_share_a_pack(monkeypatch):
    for world, ranks in ((3, (2,)), (2, (1, 0))):
        for rank in ranks:
            monkeypatch.setenv("WORLD_SIZE", str(world)), monkeypatch.setenv("RANK", str(rank))
            train("a")
    names = zipfile.ZipFile("a.zip").namelist()
    assert sorted(name for name in names if name.startswith("random")) == ["random/rank0.json", "random/rank1.json"]


def test_mindspore_against_pytorch(capsys):
    import mindspore as ms

    ours, theirs = ms.nn.LayerNorm((3,)), torch.nn.LayerNorm(3)
    for name, model, batch, framework in (
        ("a", theirs, BATCH, "pytorch"),
        ("b", ours, ms.Tensor(BATCH.numpy()), "mindspore"),
    ):
        ConfigChecker.apply_patches(framework)
        checker = ConfigChecker(model, output_zip_path=f"{name}.zip", fmk=framework)
        model(batch)
        checker.close()
    check(capsys, 0)
    assert [row[2:4] for row in sheet("weights")] == [("weight", True), ("bias", True)]


def test_foreign_and_hostile_zips(capsys, tmp_path, monkeypatch):
    train("a", flags="--name =1+1")
    (tmp_path / "b.zip").write_bytes((tmp_path / "a.zip").read_bytes()[:-30])
    assert "b.zip is not a whole zip file" in check(capsys, 2)
    for members, status, said in (
        ({"../escaped": "x"}, 2, "b.zip is not a pack"),
        ({"env": "[1"}, 2, "b.zip: its member env is damaged"),
        ({"../escaped": "x", "hyperparameters/hyperparameters_static.json": "{}"}, 1, "name is =1+1"),
    ):
        with zipfile.ZipFile("b.zip", "w") as archive:
            for item in members.items():
                archive.writestr(*item)
        assert said in check(capsys, status)
    assert not list(tmp_path.rglob("escaped"))
    assert openpyxl.load_workbook("out/result.xlsx")["hyperparameters"]["D2"].data_type == "s"
    monkeypatch.setattr(packs, "LARGEST_PACK", 100)
    assert "a.zip unpacks to more than" in check(capsys, 2)


SCRIPT = """#!/bin/bash
# it's a comment: torchrun --not this
export NCCL_ALGO=Ring; TP=${1:-2} SEQ=4096
LR=${LR:-3e-4}
touch ran $(touch ran)
python tools/prepare.py --input x
MODEL_ARGS=(
    --num-layers 12  # don't
    --seq-length "$SEQ"
)
MODEL_ARGS+=(--swiglu)
OPTIMIZER_ARGS="
    --lr ${LR} \\
    --min-lr -1
"
if [ $# -gt 1 ]; then echo "it's torchrun"; fi
OTHER=0 %s train.py "${MODEL_ARGS[@]}" $OPTIMIZER_ARGS \\
    --tp=$TP --data $DATA actor.lr=1e-6 +model.sizes='[1, 2]' --bf16 2>&1 | tee "log $(date +%%s).txt"
"""


@pytest.mark.parametrize("launcher", ["python3 -u", "torchrun", "python -m torch.distributed.launch", "msrun"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_script_is_parsed_and_not_run(tmp_path, launcher, newline):
    (tmp_path / "run.sh").write_text(SCRIPT % launcher, newline=newline)
    assert read_hyperparameters([tmp_path / "run.sh"]) == {
        "num-layers": "12",
        "seq-length": "4096",
        "swiglu": True,
        "lr": "3e-4",
        "min-lr": "-1",
        "tp": "2",
        "data": "$DATA",
        "actor.lr": "1e-6",
        "model.sizes": "[1, 2]",
        "bf16": True,
        "NCCL_ALGO": "Ring",
    }
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "said"), [("ls", "starts no training"), ("A=xx\n" + "A=$A$A\n" * 60, "a variable of")]
)
def test_a_bad_script_is_named(tmp_path, capsys, text, said):
    (tmp_path / "run.sh").write_text(text)
    assert main(["config_check", "-d", "run.sh"]) == 2 and said in capsys.readouterr().err
