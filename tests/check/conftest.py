import csv
import subprocess
import sys

import pytest

from tests.conftest import ROOT


def rows_of(folder, pattern="accuracy_checking_result_*.csv"):
    """The rows of the one file in `folder` that matches, by their first cell."""
    (path,) = folder.glob(pattern)
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))[1:]
    assert len({row[0] for row in rows}) == len(rows), "a call has two rows"
    return {row[0]: row[1:] for row in rows}


def failing(rows):
    return {name: row[:2] for name, row in rows.items() if "error" in row[:2]}


@pytest.fixture(scope="session")
def npu_dumps(tmp_path_factory):
    """Steps on the npu double: see `record` in faulty_npu.py."""
    folder = tmp_path_factory.mktemp("npu")
    subprocess.run([sys.executable, "-m", "tests.check.faulty_npu", folder], cwd=ROOT, check=True)
    return folder
