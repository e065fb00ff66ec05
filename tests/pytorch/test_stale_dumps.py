"""An older dump does not pass for the result of a run that recorded nothing."""

import shutil

import pytest
import torch

from msprobe.pytorch import PrecisionDebugger
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump


def record(path, steps=1, rank_id=None, **options):
    debugger = PrecisionDebugger(dump_path=path, **options)
    for _ in range(steps):
        debugger.start(rank_id=rank_id)
        torch.ones(2).neg()
        debugger.step()
    debugger.close()


def problems(path):
    return [problem for at in find_dumps(path) for problem in read_dump(at.path).problems]


@pytest.mark.parametrize("options", [{"steps": 0}, {"step": [5]}, {"rank": [3]}])
def test_a_later_run_that_records_nothing(tmp_path, options):
    record(tmp_path / "dump")
    record(tmp_path / "dump", **options)
    shutil.copytree(tmp_path / "dump", tmp_path / "copy", copy_function=shutil.copyfile)
    (problem,) = problems(tmp_path / "copy")
    assert "recorded nothing" in problem and f"delete {tmp_path / 'copy/unrecorded'}" in problem
    record(tmp_path / "dump")
    assert not problems(tmp_path / "dump") and len(list(tmp_path.glob("dump/earlier/*/step0"))) == 1


def test_a_crash_under_run(tmp_path, cli):
    record(tmp_path / "dump")
    (tmp_path / "train.py").write_text("import a_missing_module")
    cli("run", "-o", "dump", "train.py", status=1)
    assert "recorded nothing" in problems(tmp_path / "dump")[0]


def test_other_ranks_and_debuggers_of_the_run(tmp_path):
    with PrecisionDebugger(dump_path=tmp_path, rank=[0], step=[0, "2-3"]):
        torch.ones(2)
    record(tmp_path, steps=0, level="L0")
    record(tmp_path, rank=[0], rank_id=1)
    assert not problems(tmp_path)
    header = read_dump(find_dumps(tmp_path)[0].path).header
    assert (header.steps, header.ranks) == ("0, 2-3", "0")
    assert "numpy" in header.environment["libraries"]


def test_a_users_folder_with_the_name_of_the_marks(tmp_path):
    mine = {"notes.txt": "mine", "1.txt": "", "99999999999": "", "9999999999.5": "mine"}
    (tmp_path / "unrecorded").mkdir()
    for name, text in mine.items():
        (tmp_path / "unrecorded" / name).write_text(text)
    record(tmp_path)
    assert not problems(tmp_path)
    record(tmp_path, steps=0)
    assert "recorded nothing" in problems(tmp_path)[0]
    record(tmp_path)
    assert not problems(tmp_path)
    assert {file.name: file.read_text() for file in (tmp_path / "unrecorded").iterdir()} == mine
