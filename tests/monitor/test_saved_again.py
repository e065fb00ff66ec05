"""Both monitors' CSV files as a spreadsheet or an editor leaves them."""

import pytest

from msprobe import MsprobeError
from msprobe_core.monitor.output.rows import MonitorRow
from msprobe_core.monitor.output.tables import read_rows
from msprobe_core.monitor.v2.tables import read_v2_rows

READERS = {
    "vpp_stage;step;name;min;micro_step;notes": read_rows,
    "vpp_stage;step;module_name;min;scope;notes": lambda path: (row for _, row in read_v2_rows(path)),
}


@pytest.fixture(params=READERS, ids=["first", "second"])
def read(request, tmp_path):
    def rows(text):
        (tmp_path / "rows.csv").write_text(f"{request.param}\n{text}")
        return list(READERS[request.param](tmp_path / "rows.csv"))

    return rows


@pytest.mark.parametrize("cells", ["0;12;fc;－１．５", "0;１２;fc;−1.5", "0.0;12.0;fc;-1,5"])
def test_numbers_in_another_spelling_keep_their_values(read, cells):
    assert read(f"{cells};0;looks odd\nTotal;12;;-1.5;;\n") == [MonitorRow(0, "fc", 12, 0, {"min": -1.5})]


@pytest.mark.parametrize("cell", ["(1.5)", "1,234.5", "#DIV/0!"])
def test_a_row_is_not_dropped_for_a_cell_that_is_no_number(read, cell):
    with pytest.raises(MsprobeError, match=r"rows\.csv, step 12: `min` is .*no plain number"):
        read(f"0;12;fc;{cell};0;\n")


def test_an_unfinished_last_row_is_passed_over(read):
    assert [row.step for row in read("0;1;fc;2;0;\n0;2;fc;1e-;0;")] == [1]
