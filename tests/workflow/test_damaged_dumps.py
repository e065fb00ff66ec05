import csv
import json
import os
import pickle
import re
import shutil
import zipfile

import numpy as np
import openpyxl
import pytest

from msprobe import MsprobeError, compare
from msprobe_core.dump import reader
from tests.workflow.dumps import Step, chain, only_table, verdict_in


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


@pytest.fixture
def runs(tmp_path):
    return chain(tmp_path / "target", fault=1, task="tensor"), chain(tmp_path / "golden", task="tensor")


def test_a_dump_that_was_archived_moved_or_linked_to(runs, tmp_path):
    expected = compare(*runs).details
    archive = shutil.make_archive(tmp_path / "archive", "zip", runs[0])
    shutil.rmtree(runs[0])
    shutil.unpack_archive(archive, tmp_path / "新 a+b=c")
    (tmp_path / "link").symlink_to(tmp_path / "新 a+b=c")
    (tmp_path / "link/step7").mkdir()
    (tmp_path / "link/step8/rank0").mkdir(parents=True)
    assert compare(tmp_path / "link", runs[1], tmp_path / "输出 [x]").details == expected
    with pytest.raises(MsprobeError, match="holds no dump"):
        compare(tmp_path / "link/step7", runs[1])
    with pytest.raises(MsprobeError, match="is not a dump"):
        compare(archive, runs[1])


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 300)], ids=["missing", "cut short"])
def test_summaries_stand_in_for_lost_files(runs, tmp_path, damage):
    for path in [*runs[0].rglob("*.pt"), *runs[0].rglob("stack.json"), *runs[0].rglob("construct.json")]:
        damage(path)
    result = compare(*runs, tmp_path / "out")
    assert (result.causes[0].module, result.causes[0].method) == ("b", "fingerprints")
    assert "unreadable" in result.details.notes[0]
    assert {row["Cosine"] for row in only_table(tmp_path / "out").values()} == {"unsupported"}


@pytest.mark.parametrize(("fault", "verdict"), [(None, "inconclusive"), (1, "diverged")])
@pytest.mark.parametrize("workers", ["1", "2"])
def test_one_unreadable_rank_does_not_cost_the_others(command, compare_dumps, tmp_path, fault, verdict, workers):
    for rank in range(3):
        chain(tmp_path / "target", rank=rank, fault=fault), chain(tmp_path / "golden", rank=rank)
    os.truncate(tmp_path / "target/step0/rank1/dump.json", 500)
    shown = compare_dumps("--check", "--workers", workers, status=1).out
    assert "step 0, rank 1: not compared" in shown and "cut short" in shown
    assert verdict_in(tmp_path / "out")["verdict"] == verdict
    assert len(list(tmp_path.glob("out/compare*.csv"))) == 2
    assert "cut short" in compare_dumps("--rank", "1", status=2).err


@pytest.mark.parametrize(("fault", "verdict"), [(None, "inconclusive"), (1, "diverged")])
def test_a_killed_step_is_compared_as_far_as_it_goes(tmp_path, fault, verdict):
    target = chain(tmp_path / "target", fault=fault, killed=True)
    journal = target / "step0/rank0/journal.jsonl"
    os.truncate(journal, journal.stat().st_size - 40)
    assert compare(target, chain(tmp_path / "golden"), tmp_path / "out").verdict == verdict


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_pickle_is_run(runs, tmp_path):
    trap = Trap(tmp_path / "sprung")
    first, second, *rest = sorted(runs[0].rglob("*.pt"))
    first.write_bytes(pickle.dumps(trap))
    np.save(second.with_suffix(".npy"), np.array([trap]), allow_pickle=True)
    dump = runs[0] / "step0/rank0/dump.json"
    dump.write_text(dump.read_text().replace(second.name, second.with_suffix(".npy").name))
    for path in rest:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("t/data.pkl", pickle.dumps(trap, 2))
    assert compare(*runs, tmp_path / "out").details.methods.keys() == {"fingerprints"}
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("name", ["../../../../outside.npy", "{}/outside.npy", "link.npy"])
def test_no_data_name_leads_outside(runs, tmp_path, name):
    np.save(tmp_path / "outside.npy", np.zeros((4, 8), np.float32))
    (runs[0] / "step0/rank0/dump_tensor_data/link.npy").symlink_to(tmp_path / "outside.npy")
    dump = runs[0] / "step0/rank0/dump.json"
    dump.write_text(re.sub(r'"[\d.]+\.pt"', f'"{name.format(tmp_path)}"', dump.read_text()))
    result = compare(*runs, tmp_path / "out")
    assert "leads outside" in result.details.notes[0]
    assert {row["EucDist"] for row in only_table(tmp_path / "out").values()} == {"unsupported"}


HOSTILE = [
    "=1+1",
    "+cmd|' /C x'!A0",
    "@SUM(1)",
    "-2+3",
    "\t=1",
    " =1",
    "\x1b]0;title\x07\x9b2J\0",
    "[bold]x[/]",
    '",=1\n=2',
    "<r><f>1</f></r>",
]


def test_names_and_values_stay_text(compare_dumps, tmp_path):
    for side in ("target", "golden"):
        dump = Step(tmp_path / side)
        x = np.arange(8, dtype=np.float32)
        for number, text in enumerate(HOSTILE):
            y = x + np.float32(1 + 99 * (side == "target" and number == 6))
            x = dump.call(f"{text}.op.0.forward", [x, text], y, code=text, module=text)
        dump.end()
    edit(tmp_path / "target/step0/rank0/dump.json", lambda dump: dump.update(task="\x1b[2J\ud800"))
    shown = compare_dumps("--xlsx", "-da").out
    assert "DIVERGED" in shown and all(line.isprintable() for line in shown.splitlines())
    with next(tmp_path.glob("out/compare*.csv")).open(newline="") as file:
        rows = list(csv.reader(file))
    assert {len(row) for row in rows} == {len(rows[0])} and len(rows) == 1 + 3 * len(HOSTILE)
    for cell in (cell for row in rows for cell in row if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t"))):
        float(cell.removesuffix("%"))
    cells = [cell for row in openpyxl.load_workbook(next(tmp_path.glob("out/*.xlsx"))).active.rows for cell in row]
    assert {cell.data_type for cell in cells} == {"s", "n"}
    assert {"=1+1", "-2+3", " <r><f>1</f></r>"} <= {cell.value for cell in cells}


def nested(depth):
    return "[" * depth + '{"type": "int", "value": 1}' + "]" * depth


@pytest.mark.parametrize("depth", [150, 900, 100_000])
def test_deep_nesting_is_refused(runs, depth):
    (runs[0] / "step0/rank0/dump.json").write_text('{"data": {"A.b.0.forward": {"output": ' + nested(depth) + "}}}")
    with pytest.raises(MsprobeError, match=r"nests more than 100 levels|is not a dump"):
        compare(*runs)


def test_calls_nested_too_deeply_are_refused(runs):
    records = {f"Module.m.M.forward.{n}": {"parent": f"Module.m.M.forward.{n + 1}"} for n in range(5000)}
    edit(runs[0] / "step0/rank0/dump.json", lambda dump: dump.update(data=records))
    with pytest.raises(MsprobeError, match="nests more than 100 levels"):
        compare(*runs)


def test_huge_and_endless_files_are_refused_unread(runs):
    stack = runs[0] / "step0/rank0/stack.json"
    os.truncate(stack, reader.LARGEST_FILE + 1)
    with pytest.raises(MsprobeError, match="larger than 2 GiB"):
        compare(*runs)
    stack.unlink()
    os.mkfifo(stack)
    with pytest.raises(MsprobeError, match="not a plain file"):
        compare(*runs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": ["x", 10**9]}, r"forward.output.0.shape\[0\]: expected `int`, got `str`"),
        ({"shape": [10**18] * 60}, "more elements than any tensor"),
        ({"Norm": "big"}, "output.0.Norm: expected"),
        ({"Max": None}, "only one of Max and Min"),
        ({"fingerprint": "AAAA"}, "output.0.fingerprint: expected"),
    ],
)
def test_a_wrong_type_is_named_with_its_place(runs, change, message):
    edit(
        runs[0] / "step0/rank0/dump.json", lambda dump: dump["data"]["Torch.sin.0.forward"]["output"][0].update(change)
    )
    with pytest.raises(MsprobeError, match=message):
        compare(*runs)
