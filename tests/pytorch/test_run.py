"""`msprobe run`, through the real command line."""

import pytest

from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump

TRAINING = """
import os, sys, torch
from neighbour import model
os.chdir("/")
model[2] = torch.compile(model[2], backend="eager", fullgraph=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in range(6):
    model(torch.ones(2)).sum().backward()
    if batch % 2:
        optimizer.step()
assert torch._dynamo.utils.unpatched_nn_module_call is torch.nn.Module._wrapped_call_impl
print(sys.argv[1:], __name__)
sys.exit(7)
"""
INFERENCE = """
import torch
def state():
    return [dict(vars(owner)) for owner in (torch.nn.Module, torch.Tensor, torch.nn.functional, torch.distributed)]
before = state()
import msprobe.pytorch, threading
assert state() == before and threading.active_count() == 1, "the import has changed PyTorch"
from neighbour import model
for size in (2, 2, 3):
    torch.nn.MSELoss()(model(torch.ones(size)), torch.ones(2))
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "my code").mkdir()
        model = "from torch import nn\nmodel = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))"
        (tmp_path / "my code/neighbour.py").write_text(model)
        (tmp_path / "my code/train.py").write_text(text)
        return "my code/train.py"

    return write


def test_a_step_ends_at_the_optimizer(cli, script, tmp_path):
    done = cli("run", "-o", "out", "--step", "0,2", script(TRAINING), "--level", "-o", status=7, env={"RANK": "1"})
    assert done.stdout == "['--level', '-o'] __main__\n"
    locations = find_dumps(tmp_path / "out")
    assert [(at.step, at.rank) for at in locations] == [(0, 1), (2, 1)]
    for dump in (read_dump(at.path) for at in locations):
        calls = {call.name: call for call in dump.calls}
        assert not dump.problems and "Module.0.Linear.forward.2" not in calls
        assert {
            "Module.0.Linear.parameters_grad.1",
            "Compiled.Linear.1.backward",
            "Optimizer.SGD.step.0",
        } <= calls.keys()
        assert calls["Tensor.add_.0.forward"].body["region"] == "optimizer"
        assert calls["Module.1.Tanh.forward.0"].source.endswith("train.py:8")


def test_without_an_optimizer_a_step_is_a_call_and_a_crash_is_the_scripts_own(cli, script, tmp_path):
    done = cli("run", script(INFERENCE), status=1)
    assert done.stderr.splitlines()[1].endswith('train.py", line 10, in <module>')
    assert "shapes cannot be multiplied" in done.stderr
    dumps = [read_dump(at.path) for at in find_dumps(tmp_path / "dump_path")]
    assert [bool(dump.problems) for dump in dumps] == [False, False, True]
    assert [call.op for call in dumps[1].calls if call.kind == "api"][:3] == ["linear", "tanh", "linear"]


def test_mistakes_are_named_before_the_script_starts(cli, script):
    name = script("print('started')")
    assert "Did you mean 'train.py'" in cli("run", "my code/trian.py", status=2).stderr
    done = cli("run", "--level", "mxi", name, status=2)
    assert "Did you mean 'mix'" in done.stderr and not done.stdout
    assert "nothing was recorded" in cli("run", name).stderr


def test_the_scripts_variables_live_until_the_process_exits(cli, script):
    watch = "import sys, weakref\nkept = torch.ones(1)\nweakref.finalize(kept, print, 'freed', file=sys.stderr)"
    said = cli(
        "run", "-o", "out", script("import torch\nfrom neighbour import model\nmodel(torch.ones(2))\n" + watch)
    ).stderr
    assert said.index("the dump is in") < said.index("freed")
