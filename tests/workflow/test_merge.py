import csv
import io

import openpyxl
import pytest

from tests.workflow.dumps import chain, read_table

ROW = "Torch.sin.1.forward.output.0"


@pytest.fixture
def merge(command, compare_dumps, tmp_path):
    for rank in (0, 1, 10):
        chain(tmp_path / "target", rank=rank, fault=1 if rank else None, task="tensor")
        chain(tmp_path / "golden", rank=rank, task="tensor")
    compare_dumps("--xlsx")

    def run(config="api: [Torch.sin]\ncompare_index: [cosine, MaxAbsErr]", status=0):
        (tmp_path / "merge.yaml").write_text(config)
        done = command("merge_result", "-i", "out", "-o", "merged", "-config", "merge.yaml", status=status)
        if status:
            return done.err
        book = openpyxl.load_workbook(max(tmp_path.glob("merged/multi_ranks_compare_merge_*.xlsx")))
        return {sheet.title: {row[0]: row[1:] for row in sheet.values} for sheet in book}

    return run


def test_a_sheet_for_each_metric_and_a_column_for_each_rank(merge, tmp_path):
    sheets = merge()
    assert list(sheets) == ["Cosine", "MaxAbsErr"]
    assert sheets["Cosine"]["NPU Name"] == ("rank0", "rank1", "rank10")
    tables = [read_table(next(tmp_path.glob(f"out/*_rank{rank}_*.csv"))) for rank in (0, 1, 10)]
    assert sheets["Cosine"][ROW] == tuple(float(table[ROW]["Cosine"]) for table in tables)
    assert sheets["Cosine"]["Torch.sin.0.forward.input.1"] == ("NPU:2  Bench:2",) * 3
    assert not any(name.startswith("Module") for name in sheets["Cosine"])
    assert len(merge("api: Torch.sin")) == 6


def test_workbooks_and_files_saved_by_a_spreadsheet_give_the_same(merge, tmp_path):
    clean = merge()
    next(tmp_path.glob("out/*_rank0_*.csv")).unlink()
    path = next(tmp_path.glob("out/*_rank1_*.csv"))
    rows = list(csv.reader(io.StringIO(path.read_text())))
    text = io.StringIO()
    commas = ([*row[:8], *(cell.replace(".", ",") for cell in row[8:14]), *row[14:]] for row in rows)
    csv.writer(text, delimiter=";").writerows([["A title"], [], *commas])
    path.write_bytes(text.getvalue().encode("utf-16"))
    assert merge() == clean


def test_bad_input(merge, tmp_path):
    assert "Did you mean 'Torch.sin'" in merge("api: Torch.sine", 2)
    assert "Did you mean 'Cosine'" in merge("api: Torch.sin\ncompare_index: Cosin", 2)
    assert "`api`" in merge("compare_index: Cosine", 2)
    next(tmp_path.glob("out/*_rank0_*.csv")).unlink()
    next(tmp_path.glob("out/*_rank0_*.xlsx")).write_text("cut short")
    assert "is not a workbook" in merge(status=2)
    for path in tmp_path.glob("out/*_rank1*"):
        path.unlink()
    assert "two ranks or more" in merge(status=2)
