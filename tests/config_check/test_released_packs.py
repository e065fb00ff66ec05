"""A pack that the first release wrote compares with one of the same job that is written here."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest

from msprobe_core.config_check import pack as packs
from msprobe_core.config_check.comparison import compare_packs
from msprobe_core.config_check.environment import VARIABLES

DATA = Path(__file__).parents[1] / "data" / "packs"


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "small", "--data", "/data/first", "/data/second", "-m", "0.9"])
    monkeypatch.setattr(packs, "installed_packages", lambda: "torch=2.7.1+git1a2b3c\n")
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def run(old="", new="", **options):
        shutil.copy(DATA / "run.yaml", tmp_path)
        (tmp_path / "train.sh").write_text((DATA / "train.sh").read_text().replace(old, new))
        runpy.run_path(str(DATA / "job.py"))["run"](tmp_path / "new.zip", folder=tmp_path, **options)
        return compare_packs(DATA / "job.zip", tmp_path / "new.zip", tmp_path / "out")

    return run


def test_the_same_job_passes(compare, tmp_path):
    verdict = compare()
    assert verdict.outcome == "identical", str(verdict)
    assert "an older pack does not hold them in full" in str(verdict)
    assert compare_packs(tmp_path / "new.zip", DATA / "job.zip", tmp_path / "out").outcome == "identical"
    unpacked = "".join(path.read_text() for path in tmp_path.glob("out/*/**/*") if path.is_file())
    assert "/data/first" not in unpacked and "Answer the question" not in unpacked


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"old": "--steps 100", "new": "--steps 200"}, "steps is 100 in bench and 200 in cmp"),
        ({"old": "--steps 100", "new": "--steps 100 --swiglu"}, "swiglu is not set in bench"),
        ({"old": "--bf16", "new": ""}, "bf16 is True in bench and not set in cmp"),
        ({"old": "/data/first", "new": "/data/third"}, "data is"),
        ({"order": (1, 2, 3)}, "in another order"),
    ],
)
def test_a_change_is_found(compare, change, line):
    verdict = compare(**change)
    assert [line in text for text, matters in verdict.differences] == [True] and not verdict.is_clear
