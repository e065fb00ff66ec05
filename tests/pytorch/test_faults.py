"""A bad day, in real processes: killed, out of disk, or sharing a dump_path."""

import os
import random
import resource
import signal
import time

import pytest
import torch
from torch import nn

from msprobe.pytorch import PrecisionDebugger
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from tests.pytorch.models import Lambda
from tests.pytorch.processes import FORK, Child

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def train(path, steps=2, slope=0.1, task="statistics", rank_id=None, before_layer=lambda: None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(64, 64), nn.LeakyReLU(slope))))

    def hook(*_):
        before_layer()

    for layer in model:
        layer.register_forward_pre_hook(hook)
    debugger = PrecisionDebugger(dump_path=path, level="mix", task=task, **options)
    for _ in range(steps):
        debugger.start(model, rank_id=rank_id)
        loss = model(torch.ones(2, 64)).sum()
        loss.backward()
        debugger.step()
    debugger.close()
    return loss.item()


def dumps(path):
    return [read_dump(location.path) for location in find_dumps(path)]


def slopes(path):
    """The slope that each step and rank was recorded with."""
    found = {(at.step, at.rank): read_dump(at.path).calls for at in find_dumps(path)}
    return {
        at: next(c.body["settings"]["negative_slope"] for c in calls if c.op == "LeakyReLU")
        for at, calls in found.items()
    }


@pytest.mark.parametrize("seed", range(4))
def test_kill_keeps_every_completed_module(tmp_path, seed):
    begun = FORK.Value("i", 0, lock=False)

    def count():
        begun.value += 1

    task = ("statistics", "tensor")[seed % 2]
    child = Child(lambda: train(tmp_path, steps=10**6, task=task, before_layer=count)).process
    chance = random.Random(seed)
    layers = chance.randrange(14, 40)
    while begun.value < layers and child.is_alive():
        time.sleep(chance.random() / 2000)
    os.kill(child.pid, signal.SIGKILL)
    child.join()
    *whole, last = dumps(tmp_path)
    assert whole and not any(dump.problems for dump in whole)
    recorded = [call for dump in (*whole, last) for call in dump.calls if call.kind == "module" and call.module]
    assert sum(not call.is_backward for call in recorded) >= begun.value - 1
    outputs = [leaf for call in last.calls if call.kind == "module" for leaf in call.tensors("output")]
    assert all(last.sketch(leaf).norm == pytest.approx(leaf.norm, rel=1e-6) for leaf in outputs)
    assert last.problems or len(last.calls) == len(whole[0].calls)


@pytest.mark.parametrize(("task", "room"), [("statistics", 5000), ("tensor", 10_000)])
def test_full_disk(tmp_path, task, room):
    def with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        return train(tmp_path / "full", task=task)

    loss, log = Child(with_little_room).result()
    assert loss == Child(train, tmp_path / "roomy").result()[0]
    assert len(log) == 1 and "File too large" in log[0] and "incomplete" in log[0]
    assert [bool(dump.problems and dump.calls) for dump in dumps(tmp_path / "full")] == [True, True]


def test_read_only_folder(tmp_path):
    def without_rights():
        train(tmp_path / "elsewhere")  # imports what is needed while it can be read
        if os.getuid() == 0:  # for root, nothing is read-only
            os.setuid(65534)
        return train(tmp_path / "locked" / "dump")

    (tmp_path / "locked").mkdir(mode=0o555)
    loss, log = Child(without_rights).result()
    assert loss and len(log) == 1 and "Permission denied" in log[0] and "goes on unrecorded" in log[0]


def test_second_run_sets_the_whole_first_aside(tmp_path):
    for rank in (1, 0):
        assert not Child(lambda rank=rank: train(tmp_path, steps=3, rank_id=rank)).result()[1]
    _, log = Child(lambda: train(tmp_path, steps=1, slope=0.2)).result()
    (first,) = (tmp_path / "earlier").iterdir()
    assert slopes(tmp_path) == {(0, 0): 0.2} and str(first) in log[0]
    assert slopes(first) == {(step, rank): 0.1 for step in range(3) for rank in range(2)}
    Child(lambda: train(tmp_path, steps=1, slope=0.3)).result()
    assert slopes(tmp_path) == {(0, 0): 0.3} and len(list((tmp_path / "earlier").iterdir())) == 2


def test_unrelated_processes_are_not_mixed(tmp_path):
    together = FORK.Barrier(3)
    children = [Child(lambda s=s: train(tmp_path, slope=s, before_layer=together.wait)) for s in (0.1, 0.2, 0.3)]
    assert sum("another process" in line for child in children for line in child.result()[1]) == 2
    roots = [tmp_path, *(tmp_path / "concurrent").iterdir()]
    runs = [slopes(root / "step0") | slopes(root / "step1") for root in roots]
    assert sorted(tuple(run.values()) for run in runs) == [(0.1, 0.1), (0.2, 0.2), (0.3, 0.3)]


def test_odd_paths_and_module_names(tmp_path):
    (tmp_path / "real 数据").mkdir()
    (tmp_path / "a+b=[c]*").symlink_to("real 数据")
    names = ["../up", "a/b\\c", "层 \n\x1b[31m", "x" * 5000, "x" * 5001, "\udc80", "forward", "=1+1"]
    model = Lambda(lambda self, x: [child(x + place) for place, child in enumerate(self.children())])
    model._modules.update({name: nn.Identity() for name in names})
    with PrecisionDebugger(dump_path=tmp_path / "a+b=[c]*", task="tensor", level="L0", model=model) as debugger:
        model(torch.zeros(()))
    debugger.close()
    (dump,) = dumps(tmp_path / "real 数据")
    found = {call.module: dump.load(call.leaves[0]).item() for call in dump.calls if call.module}
    assert found == {name.replace("\udc80", "?"): place for place, name in enumerate(names)} and not dump.problems
