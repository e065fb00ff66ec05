"""How `msprobe diagnose` reads a command. The how-to page on curves that part runs it from start to end."""

import pytest

from msprobe_core.errors import MsprobeError
from msprobe_core.workflow.long_runs.programs import UserCommand


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a b.py").touch()


@pytest.mark.parametrize(
    ("command", "launcher", "program"),
    [
        ("A=1 python -u 'a b.py' -m x.py", "python -u", ["a b.py", "-m", "x.py"]),
        ("python -m package.train --lr 1", "python", ["-m", "package.train", "--lr", "1"]),
        ("torchrun --nproc-per-node 2 'a b.py'", "torchrun --nproc-per-node 2", ["a b.py"]),
        ("python -m torch.distributed.run --module train", "python -m torch.distributed.run", ["-m", "train"]),
        ("msrun --worker_num=2 python 'a b.py'", "msrun --worker_num=2 --join=True python", ["a b.py"]),
    ],
)
def test_the_recorder_goes_between_the_launcher_and_the_program(command, launcher, program):
    parsed = UserCommand.parse(command, "--golden")
    assert (parsed.launcher, parsed.program) == (launcher.split(), program)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "must begin with python"),
        ("bash train.sh", "must begin with python"),
        ("python 'a b.py' | tee log", "no shell"),
        ("python 'a b.py", "quotes"),
        ("python missing.py", "does not exist"),
        ("python -c pass", "names no script"),
    ],
)
def test_a_command_that_cannot_be_run_is_refused(command, message):
    with pytest.raises(MsprobeError, match=message):
        UserCommand.parse(command, "--golden")


FORGETS_TO_TRAIN = """
import sys, torch
net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.1))
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for step in range(5):
    optimizer.zero_grad()
    net(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    if step == 2:
        net.train(sys.argv[1] == "golden")
"""


def test_a_model_left_in_evaluation_mode_shows_though_dropout_is_off(cli, tmp_path):
    (tmp_path / "train.py").write_text(FORGETS_TO_TRAIN)
    for name in ("golden", "target"):
        cli("run", "--task", "trace", "--seed", "0", "--no-dropout", "-o", name, "train.py", name)
    done = cli("compare", "-tp", "target", "-gp", "golden", "--check", status=1)
    assert "step 3" in done.stdout
    assert "dropout would run nowhere here, and at a rate of 0.1 in the golden run" in done.stdout
