import csv
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msprobe_core.io.cells import from_text, printable
from msprobe_core.io.tables import parse_table, quoted
from msprobe_core.io.text import read_text
from msprobe_core.monitor.output.tables import CsvWriter
from msprobe_core.monitor.sampling.samples import Sample


@pytest.mark.parametrize("text", ["{}", "a: 层", "dump_path: 数据", '{"list": ["模块"]}\n' * 50, '"\x1b\x01"'])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "gbk"])
def test_short_files_are_read_in_any_encoding(tmp_path, text, encoding):
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize("separator", ",;\t|")
def test_a_table_is_found_below_a_title(separator):
    text = 'Name, and; more\n\nName # Size\n"a;b,c"#"0,5"\n#\n'.replace("#", separator).replace("Name,", "Names,")
    assert parse_table(text, "name", Path()) == [["name", "size"], ["a;b,c", "0.5"]]


@given(st.text())
def test_any_text_is_one_cell_on_one_line(text):
    ((cell, _),) = csv.reader([quoted(text) + ",next"])
    assert cell.isprintable() and not cell.startswith(("=", "@")) and from_text(cell) in (printable(text), text[1:])


def test_the_monitor_spells_out_control_characters(tmp_path):
    CsvWriter(tmp_path, 1, 6).write(0, [Sample("actv", 0, "a\x1b[2J\nb", None, 0, ())])
    assert "0,a\\x1b[2J\\nb,0," in (tmp_path / "actv_0-0.csv").read_text()
