"""`--config`, the valid rows of grouped matmuls, and plugins' columns."""

import csv
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from msprobe import MsprobeError, compare
from msprobe.pytorch import PrecisionDebugger
from msprobe_core import plugins
from msprobe_core.hookspecs import hookimpl

OUTPUT = "NPU.npu_grouped_matmul.0.forward.output.0"


def record(folder, result, **keywords):
    library = SimpleNamespace(npu_grouped_matmul=lambda x, **_: result.clone())
    debugger, x = PrecisionDebugger(task="tensor", dump_path=folder), torch.ones(4, 3)
    debugger.register_custom_api(library, "npu_grouped_matmul", "NPU")
    with debugger:
        library.npu_grouped_matmul(x, **keywords)
    debugger.close()
    return folder


def output_row(result):
    with next(iter(result.tables.values())).open() as file:
        return next(row for row in csv.DictReader(file) if row["NPU Name"] == OUTPUT)


@pytest.mark.parametrize("groups", [{"group_list": torch.tensor([1, 1])}, {"group_list": [1, 2], "group_list_type": 0}])
@pytest.mark.parametrize("changed_row", [1, 2])
def test_only_the_valid_rows_count(tmp_path, groups, changed_row):
    golden, target = torch.ones(4, 3), torch.ones(4, 3)
    target[changed_row] = 9
    result = compare(
        record(tmp_path / "t", target, **groups), record(tmp_path / "g", golden, **groups), tmp_path / "out"
    )
    assert float(output_row(result)["MaxAbsErr"]) == (8 if changed_row == 1 else 0)


@pytest.mark.parametrize("section", ["right_matmul", "left_matmul", "left_right_matmul"])
def test_a_rotation_is_undone(tmp_path, section):
    golden, left, right = (
        torch.randn(4, 3),
        torch.linalg.qr(torch.randn(4, 4))[0],
        torch.linalg.qr(torch.randn(3, 3))[0],
    )
    target = left.T @ golden if "left" in section else golden
    runs = record(tmp_path / "t", target @ right.T if "right" in section else target), record(tmp_path / "g", golden)
    np.save(tmp_path / "left.npy", left), torch.save(right, tmp_path / "right.pt")
    maps = {
        hand: f"{{{hand}.{kind}: [{OUTPUT}.pt]}}"
        for hand, kind in (("left", "npy"), ("right", "pt"))
        if hand in section
    }
    text = ", ".join(f"{f'{hand}_' * (len(maps) > 1)}target_tensor_map: {files}" for hand, files in maps.items())
    (config := tmp_path / "config.yaml").write_text(f"{section}: {{{text}}}")
    assert compare(*runs).verdict == "diverged"
    result = compare(*runs, tmp_path / "out", config=config)
    assert result.verdict == "close" and float(output_row(result)["MaxAbsErr"]) < 1e-5
    for wrong, said in ((f"left.npy: {OUTPUT}.pt", "cannot be post-processed"), ("left.npy: other", "names no tensor")):
        config.write_text(f"right_matmul: {{target_tensor_map: {{{wrong}}}}}")
        with pytest.raises(MsprobeError, match=said):
            compare(*runs, config=config)


def test_a_plugin_adds_columns(tmp_path, monkeypatch):
    class Plugin:
        @hookimpl
        def msprobe_metric_columns(self):
            return {
                "Bias, mean": lambda a, b: (a - b).mean(),
                "Text": lambda a, b: "=a,b",
                "Broken": lambda a, b: 1 / 0,
            }

    installed = [*plugins.entry_points(group="msprobe"), SimpleNamespace(name="x", load=Plugin, dist=None, value="x")]
    monkeypatch.setattr(plugins, "entry_points", lambda group: installed)
    runs = record(tmp_path / "t", torch.zeros(2)), record(tmp_path / "g", torch.ones(2))
    cells = list(output_row(compare(*runs, tmp_path / "out", workers=1)).items())
    start = [title for title, _ in cells].index("Five Thousandths Err Ratio") + 1
    assert cells[start : start + 4] == [
        ("Bias, mean", "-1.0"),
        ("Text", "'=a,b"),
        ("Broken", "unsupported"),
        ("NPU max", "0.0"),
    ]
