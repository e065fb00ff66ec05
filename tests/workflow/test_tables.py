import json
import math

import numpy as np
import openpyxl
import pytest

from msprobe import compare
from msprobe_core.io.tables import quoted
from msprobe_core.report.tables import table, xlsx
from msprobe_core.report.tables.results import Marks, Settlement
from tests.workflow.dumps import Step, chain, only_table, read_table

JUDGEMENTS = ("Result", "Err_message", "Accuracy Reached or Not")
INF, NAN = math.inf, math.nan


def same_cell(ours, theirs):
    try:
        a, b = (float(cell.removesuffix("%")) for cell in (ours, theirs))
    except ValueError:
        return ours == theirs
    return ours == theirs or a == pytest.approx(b, rel=1e-9, abs=2e-12)


def differences(ours, theirs, columns=None):
    return [
        (name, column, ours[name][column], cell)
        for name, row in theirs.items()
        for column, cell in row.items()
        if column not in JUDGEMENTS and column in (columns or row) and not same_cell(ours[name][column], cell)
    ]


@pytest.mark.parametrize(
    "sample",
    [
        "torch_statistics_L1",
        "torch_tensor_mix",
        "torch_md5_mix",
        "torch_debug",
        "torch_gloo_2rank",
        "mindspore_tensor_mix",
    ],
)
def test_rows_columns_and_cells_are_the_peers(peer_samples, sample, tmp_path):
    folder = peer_samples / "26.2.0" / sample
    result = compare(folder / "target", folder / "golden", tmp_path)
    for (_, rank), path in result.tables.items():
        name = f"step0_{path.name.partition('_rank')[0]}{f'_rank{rank}' * ('gloo' in sample)}.csv"
        ours, theirs = read_table(path), read_table(folder / "expected" / name)
        assert list(ours) == list(theirs)
        assert list(next(iter(ours.values()))) == list(next(iter(theirs.values())))
        assert differences(ours, theirs) == []


@pytest.mark.parametrize("release", ["1.2.2", "8.3.2"])
def test_metrics_of_older_releases(peer_samples, release, tmp_path):
    folder = peer_samples / release / "torch_tensor_mix"
    compare(folder / "target", folder / "golden", tmp_path)
    ours, theirs = only_table(tmp_path), read_table(folder / "expected" / "step0_compare_result.csv")
    measured = {name: row for name, row in theirs.items() if row["NPU Dtype"].startswith("torch")}
    assert len(measured) > 40
    assert differences(ours, measured, ["Cosine", "EucDist", "MaxAbsErr", "One Thousandth Err Ratio", "NPU max"]) == []


def test_across_frameworks_without_a_mapping(peer_samples, tmp_path):
    samples = peer_samples / "26.2.0"
    result = compare(samples / "mindspore_tensor_mix/golden", samples / "torch_tensor_mix/golden", tmp_path)
    ours = only_table(tmp_path)
    theirs = read_table(samples / "mindspore_tensor_mix/expected/step0_golden_vs_torch_golden_compare_result.csv")
    assert differences(ours, {name: row for name, row in theirs.items() if row["Bench Dtype"] != "N/A"}) == []
    assert result.verdict == "close"
    assert {(row["Bench Name"] == "N/A", row["Result"]) for row in ours.values()} == {
        (True, "warning"),
        (False, "pass"),
    }


# What mindstudio-probe 26.2.0 writes for each pair: the six metrics of tensors, and the eight of statistics.
EDGES = [
    ([1, NAN, 2], [1, NAN, 3], "0.989949493661,1.0,1.0,0.333333343267,0.666666666667,0.666666666667", "0," * 7 + "0"),
    ([1, NAN, 2], [1, 2, 3], ",".join(["N/A"] * 6), ",".join(["Nan"] * 8)),
    ([1, 2, 2], [1, INF, 3], ",".join(["N/A"] * 6), "-inf,0,-inf,-inf,-inf,0,-inf,-inf"),
    ([1, -INF], [1, 2], ",".join(["N/A"] * 6), "-1.0,-inf,-inf,inf,50.0%,-inf,-inf,inf"),
    ([0, 0], [0, 0], "1.0,0.0,0.0,0.0,1.0,1.0", "0," * 7 + "0"),
    ([1, 0], [0, 0], "Nan,1.0,1.0,8388608.0,0.5,0.5", "1.0,0,0.5,1.0,inf,0,inf,inf"),
    ([1], [2], "unsupported,unsupported,1.0,0.5,unsupported,unsupported", "-1.0," * 4 + "50.0%," * 3 + "50.0%"),
    ([[1, 2]], [1, 2], "1.0,0.0,0.0,0.0,1.0,1.0", "0," * 7 + "0"),
    ([1, 2, 3], [1, 2], ",".join(["shape unmatched"] * 6), None),
    (
        [1, 2.0001, 3],
        [1, 2, 3.01],
        "0.999999,0.010000489425657441,0.009999990463,0.003322256031,0.666666666667,1.0",
        None,
    ),
]


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_edge_cases_read_as_the_peers_do(task, tmp_path):
    for side, name in enumerate(("target", "golden")):
        dump = Step(tmp_path / name, task=task, level="L0")
        for number, edge in enumerate(EDGES):
            dump.call(f"Module.m{number}.M.forward.0", [], np.array(edge[side], np.float32))
        dump.end()
    compare(tmp_path / "target", tmp_path / "golden", tmp_path / "out")
    for row, edge in zip(only_table(tmp_path / "out").values(), EDGES, strict=True):
        expected = edge[2 if task == "tensor" else 3]
        assert expected is None or all(map(same_cell, list(row.values())[8:], expected.split(","))), (edge, row)


def test_result_is_our_judgement_across_ranks(peer_samples):
    folder = peer_samples / "26.2.0" / "torch_gloo_2rank"
    rows = compare(folder / "target", folder / "golden").rows().set_index(["rank", "NPU Name"])
    assert set(rows[rows.Result == "error"].index) == {
        (1, "Functional.layer_norm.0.forward.input.4"),
        (1, "Functional.layer_norm.0.forward.output.0"),
        (1, "Module.norm.LayerNorm.forward.0.output.0"),
    }
    assert rows.Result[1, "Functional.layer_norm.0.forward.input.0"] == "pass"
    assert rows.Result[1, "Torch.relu.0.forward.output.0"] == "warning"
    assert rows.Result[0, "Distributed.all_reduce.0.forward.input.0"] == "pass"
    assert rows.Result[0, "Distributed.all_reduce.0.forward.output.0"] == "warning"
    assert rows.MinRelativeErr[0, "Distributed.all_reduce.0.forward.output.0"] == pytest.approx(23.363334497380553)
    assert "eps is 1" in json.loads(rows.Err_message[1, "Functional.layer_norm.0.forward.output.0"])[0]


@pytest.mark.parametrize(("outcome", "result"), [("diverged", "warning"), ("close", "pass")])
def test_the_verdict_changes_only_the_results_of_a_draft(outcome, result, tmp_path):
    mark, draft, path = "?:1.0e-02", tmp_path / "draft", tmp_path / "table.csv"
    written = Settlement([], [], "diverged").of(mark)
    text = f"x,{written}"  # a user's text that reads like the result
    draft.write_text(f"name,Result,Err_message,stack\n{quoted(text)},{written},{quoted(text)}\nb,pass,[],N/A\n")
    marks = Marks([mark, "pass,[]"], [written, "pass,[]"], [0, 1])
    for _ in range(2):  # a cluster may repeat a task
        table.settle(draft, path, marks, Settlement([], [], outcome))
        _, first, second = table.read_rows(path)
        assert (first[0], first[1], first[3], second) == (text, result, text, ["b", "pass", "[]", "N/A"])


def test_rows_do_not_come_from_a_later_comparison(tmp_path):
    target, golden = chain(tmp_path / "target", fault=1), chain(tmp_path / "golden")
    first = compare(target, golden, tmp_path / "out")
    second = compare(golden, golden, tmp_path / "out")
    assert set(second.rows().Result) == {"pass"}
    assert set(first.rows().Result) == {"pass", "warning", "error"}


def test_workbook_has_numbers_and_highlighted_rows(compare_dumps, tmp_path):
    chain(tmp_path / "target", fault=1), chain(tmp_path / "golden")
    compare_dumps("--xlsx")
    header, *rows = openpyxl.load_workbook(next(tmp_path.glob("out/*.xlsx"))).active.rows
    names = [cell.value for cell in header]
    colours = {row[names.index("Result")].value: {cell.fill.fgColor.rgb for cell in row} for row in rows}
    assert colours == {"pass": {"00000000"}, "warning": {"FFFFEB9C"}, "error": {"FFFFC7CE"}}
    expected = [float(row["NPU min"]) for row in only_table(tmp_path / "out").values()]
    assert [row[names.index("NPU min")].value for row in rows] == pytest.approx(expected, rel=1e-15)


def test_rows_beyond_one_sheet_go_on_in_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(xlsx, "_MOST_ROWS", 2)
    xlsx.write_xlsx(tmp_path / "a.xlsx", {"Sheet": [["NPU MD5"], *([f"{number}e5"] for number in range(4))]})
    sheets = [[row[0] for row in sheet.values] for sheet in openpyxl.load_workbook(tmp_path / "a.xlsx")]
    assert sheets == [["NPU MD5", "0e5", "1e5"], ["NPU MD5", "2e5", "3e5"]]


def test_diff_analyze_has_the_peers_shape_and_our_cause(command, peer_samples, tmp_path):
    folder = peer_samples / "26.2.0" / "torch_gloo_2rank"
    command("compare", "-tp", folder / "target/step0", "-gp", folder / "golden/step0", "-da")
    ours = json.loads(next(tmp_path.glob("output/compare_result_rank1_*.json")).read_text())
    theirs = json.loads((folder / "expected/step0_da_compare_result_rank1.json").read_text())
    assert list(ours) == list(theirs)
    for key in ("NPU Name", "state", "api_origin_name", "NPU_Stack_Info", "Bench l2norm", "Requires_grad Consistent"):
        record = "Functional.layer_norm.0.forward"
        assert [row[key] for row in ours[record]["op_items"]][:1] == [row[key] for row in theirs[record]["op_items"]][
            :1
        ]
    assert next(name for name, record in ours.items() if not record["is_same"]) == "Functional.layer_norm.0.forward"
    ((rank, (first,)),) = json.loads(next(tmp_path.glob("output/diff_analyze_*.json")).read_text()).items()
    assert (rank, first["op_name"]) == ("rank_1", "Functional.layer_norm.0.forward")
    assert list(first["data_info"]["output"]) == ["Functional.layer_norm.0.forward.output.0"]
