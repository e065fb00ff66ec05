import json
import random
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import torch

from msprobe.core.config_check import ConfigChecker
from msprobe_core.cli import main
from msprobe_core.config_check import pack as packs

TOKEN = "s3cr3t-value-0123456789"
BATCH = torch.arange(12.0).reshape(4, 3)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setattr(packs, "installed_packages", lambda: "torch=2.10\n")  # listing them takes a third of a second


def train(name, seed=0, batch=BATCH, flags="--lr 1e-4", draws=1):
    (script := Path(f"{name}.sh")).write_text(f"python train.py {flags}\n")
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


PLANTED = {
    "train.sh": """export WANDB_API_KEY=PLANTED01 OTHER=PLANTED02
source /home/PLANTED03/env.sh
huggingface-cli login --token hf_PLANTED04
/home/PLANTED05/bin/tool PLANTED06
echo PLANTED07 > key.txt
if [ -f x ]; then A=PLANTED08; fi
torchrun /home/PLANTED09/train.py PLANTED10 --mlflow-tracking-token PLANTED11 --openai_key PLANTED12 --a $A \\
  --data 'https://example.org/a?token=PLANTED13' --b aPLANTED14== --c -xPLANTED15y --d $FROM_OUTSIDE --pin 73914682 \\
  "e={k: PLANTED16}" 'f={key:PLANTED28}' '{PLANTED29}' --card "4111 2222 3333 4444" --eos $EOS_TOKEN_ID""",
    "run.yaml": "prompt: Say PLANTED17\npin: 73914682\nblend: {/data/PLANTED18: 0.5}\nlist: [{k: PLANTED19}]",
}


def test_nothing_that_is_planted_reaches_a_pack(capsys, monkeypatch, tmp_path):
    for name, text in PLANTED.items():
        Path(name).write_text(text)
    for item in {"FROM_OUTSIDE": "PLANTED20", "HCCL_ALGO": "PLANTED21", "EOS_TOKEN_ID": "2"}.items():
        monkeypatch.setenv(*item)
    monkeypatch.setattr(packs, "installed_packages", lambda: "torch=2.7.1+PLANTED22\nown=/home/PLANTED23\n")
    monkeypatch.setattr(sys, "argv", ["train.py", "PLANTED24", "--key", "PLANTED25"])

    class Model(torch.nn.Module):
        def forward(self, ids, prompt):
            return ids

    ConfigChecker.apply_patches("pytorch")
    random.seed("PLANTED26")
    checker = ConfigChecker(model := Model(), [tmp_path / name for name in PLANTED], "a.zip")
    model(torch.tensor([5, 9, 7]), prompt="PLANTED27")
    checker.close()
    archive = zipfile.ZipFile("a.zip")
    everything = b"".join(map(archive.read, archive.namelist())).decode()
    assert not re.findall(rf".*(?:PLANTED|73914682|4111\W|{tmp_path}|{Path(__file__).parent}).*", everything)
    assert '"eos": "2"' in everything and "test_packs.py, line" in everything
    assert not re.search("[0-9a-f]{128}", everything), "sixteen projections give three token ids away"


def run_job(name, model, *args, **kwargs):
    checker = ConfigChecker(model, None, f"{name}.zip")
    model(*args, **kwargs)
    checker.close()


def test_running_statistics_are_compared(capsys):
    for shift, name in enumerate("ab"):
        model = torch.nn.BatchNorm1d(3).eval()
        model.running_mean += shift
        run_job(name, model, BATCH)
    assert "running_mean has other values" in check(capsys, 1)


def test_one_token_of_many_is_compared(capsys):
    ids = torch.randint(150_000, (8, 2048), generator=torch.Generator().manual_seed(0))
    run_job("a", torch.nn.Identity(), ids), run_job("b", torch.nn.Identity(), ids.int())
    check(capsys, 0)
    ids[0, 0] += 1
    run_job("b", torch.nn.Identity(), ids)
    assert "args.0 has the same statistics, but its elements differ" in check(capsys, 1)


def test_arguments_that_are_not_tensors_are_compared(capsys):
    model = torch.nn.MultiheadAttention(3, 1)
    run_job("a", model, BATCH, BATCH, BATCH, need_weights=True)
    run_job("b", model, BATCH, BATCH, BATCH, need_weights=False)
    assert "kwargs.need_weights is True in bench and False in cmp" in check(capsys, 1)


def test_what_only_one_pack_holds_is_a_doubt(capsys):
    train("a")
    assert main(["config_check", "-d", "a.sh", "-o", "b.zip"]) == 0
    assert "cannot pass: 1\n  only bench holds dataset, weights, random" in check(capsys, 1)
    assert main(["config_check", "-d", "-o", "a.zip"]) == 0
    assert "only cmp holds the settings of scripts" in check(capsys, 1)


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
    train("a", flags="--name =add")
    (tmp_path / "b.zip").write_bytes((tmp_path / "a.zip").read_bytes()[:-30])
    assert "b.zip is not a whole zip file" in check(capsys, 2)
    for members, status, said in (
        ({"../escaped": "x"}, 2, "b.zip is not a pack"),
        ({"env": "[1"}, 2, "b.zip: its member env is damaged"),
        ({"../escaped": "x", "hyperparameters/hyperparameters_static.json": "{}"}, 1, "name is =add"),
    ):
        with zipfile.ZipFile("b.zip", "w") as archive:
            for item in members.items():
                archive.writestr(*item)
        assert said in check(capsys, status)
    assert not list(tmp_path.rglob("escaped"))
    assert openpyxl.load_workbook("out/result.xlsx")["hyperparameters"]["D2"].data_type == "s"
    monkeypatch.setattr(packs, "LARGEST_PACK", 100)
    assert "a.zip unpacks to more than" in check(capsys, 2)
