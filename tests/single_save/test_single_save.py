import json

import openpyxl
import pytest
import torch

from msprobe import MsprobeError
from msprobe.core import SingleComparator, SingleSave


def test_every_difference_reaches_the_workbooks(tmp_path, capsys):
    for run in (0, 1):
        SingleSave(tmp_path / str(run))
        x = torch.tensor([1, 2, 4 + 0.02 * run, torch.nan], dtype=torch.float64)
        SingleSave.save({"x": torch.ones(2).bfloat16(), "ids": torch.tensor([2**60 + run]), "d": {"=a": x, "b": x[:2]}})
        SingleSave.save({"x": torch.ones(2 + run)})
        SingleSave.step()
        SingleSave.save_ex({"x": [x] * run})
    SingleComparator.compare(tmp_path / "0", tmp_path / "1", tmp_path / "out")
    rows = {path.stem: list(openpyxl.load_workbook(path).active.values)[1:] for path in (tmp_path / "out").iterdir()}
    assert [row[:7] for row in rows["x"]] == [
        (0, 0, 0, 0, "[2]", "[2]", 100),
        (0, 0, 1, 0, "[2]", "[3]", 0),
        (1, 0, None, 0, "missing", "[4]", 0),
    ]
    assert rows["ids"][0][6:8] == (0, 0)
    by_key = {row[3]: row[6:] for row in rows["d"]}
    assert by_key == {"=a": pytest.approx((75, 2, 0.02, 0.02 / 4.02, 75, 100)), "b": (100, None, 0, 0, 100, 100)}
    assert "x: 2 of 3 tensors differ, first at step 0" in capsys.readouterr().out
    described = json.loads((tmp_path / "0/data/x/step0/rank0/micro_step1/x.json").read_text())
    assert described == {"data": {"max": 1, "min": 1, "mean": 1, "norm": pytest.approx(2**0.5), "shape": [2]}}


def test_tags_stay_inside_the_folder_and_bad_input_is_named(tmp_path):
    SingleSave(tmp_path / "run")
    SingleSave.save({"..": torch.ones(1), "../../up": torch.ones(1)})
    files = list(tmp_path.rglob("*.npy"))
    assert len(files) == 2 and all(file.is_relative_to(tmp_path / "run/data") for file in files)
    with pytest.raises(MsprobeError, match="holds nothing"):
        SingleComparator.compare(tmp_path / "run", tmp_path, tmp_path / "out")
    files[0].write_bytes(b"damaged")
    with pytest.raises(MsprobeError, match="not a saved tensor"):
        SingleComparator.compare(tmp_path / "run", tmp_path / "run", tmp_path / "out")


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.suffix in (".npy", ".json", ".txt")}


def test_a_second_run_moves_all_of_the_first_aside(tmp_path, monkeypatch):
    def run(steps, tags):
        SingleSave(tmp_path / "elsewhere")
        SingleSave(tmp_path / "run")
        SingleSave.save_config({"steps": steps})
        for _ in range(steps):
            SingleSave.save(dict.fromkeys(tags, torch.ones(1)))
            SingleSave.step()

    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        run(3, "xy")
    monkeypatch.delenv("RANK")
    first = files_in(tmp_path / "run")
    assert len(first) == 1 + 2 * 3 * 2 * 2
    (tmp_path / "run/data/notes.txt").write_text("mine")
    run(1, "x")
    (earlier,) = tmp_path.glob("run/earlier/*")
    assert files_in(earlier) == first and json.loads((earlier / "configurations.json").read_text()) == {"steps": 3}
    place = "x/step0/rank0/micro_step0"
    assert files_in(tmp_path / "run/data") == {"notes.txt", f"{place}/x.npy", f"{place}/x.json"}


def test_nested_values_and_repeated_saves_are_kept(tmp_path, capsys):
    for run in (0, 1):
        SingleSave(tmp_path / str(run))
        SingleSave.save({"cache": [(torch.ones(1), torch.ones(1) * run)], "keys": {"01": run, "1": 5}})
        SingleSave.save_ex({"again": [torch.ones(1)] * 2})
        SingleSave.save_ex({"again": [torch.ones(1)]})
    SingleComparator.compare(tmp_path / "0", tmp_path / "1", tmp_path / "out")
    said = capsys.readouterr().out
    assert "cache: 1 of 2" in said and "keys: 1 of 2" in said and "again: 0 of 1" in said
    assert len(list(tmp_path.glob("0/data/again/step0/rank0/again.?.npy*"))) == 3


def test_workbooks_are_neither_overwritten_nor_left_to_mix(tmp_path):
    output = tmp_path / "out"
    output.mkdir()
    for name in ("loss", "budget"):
        (output / f"{name}.xlsx").write_text("mine")
    for tag in ("old", "loss"):
        SingleSave(tmp_path / tag)
        SingleSave.save({tag: 1.0})
        SingleComparator.compare(tmp_path / tag, tmp_path / tag, output)
    assert {file.stem for file in output.glob("*.xlsx")} == {"loss", "budget"}
    (earlier,) = output.glob("earlier/*")
    assert (earlier / "loss.xlsx").read_text() == "mine" and (earlier / "old.xlsx").exists()
