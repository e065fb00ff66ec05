"""Dumps in format 1, which every later release must open whole. They are never regenerated."""

import json
from pathlib import Path

import numpy as np
import pytest

from msprobe import compare
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from msprobe_core.numerics.summary import summarise

STORED = Path(__file__).parent.parent / "data" / "format1"
KINDS = sorted(folder.name for folder in STORED.iterdir())


def dump_of(kind):
    (place,) = find_dumps(STORED / kind)
    return place.path, read_dump(place.path)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "killed"])
def test_every_record_and_tensor_is_read(kind):
    path, dump = dump_of(kind)
    stored = json.loads(path.read_text())
    assert stored["format"] == 1 and not dump.problems
    listed = json.loads(path.with_name("construct.json").read_text()) if stored["task"] == "structure" else None
    assert {call.name for call in dump.calls} == set(listed or [*stored["data"], *stored["frames"]])
    saved = [leaf for call in dump.calls for leaf in call.leaves if "data_name" in leaf.entry]
    assert {leaf.entry["data_name"] for leaf in saved} == {file.name for file in path.parent.glob("dump_tensor_data/*")}
    for leaf in saved:
        summary = summarise(dump.load(leaf))
        assert summary[:4] == pytest.approx(leaf.statistics, rel=1e-12, abs=1e-15)
        assert np.frombuffer(summary.fingerprint, ">f4") == pytest.approx(
            np.frombuffer(leaf.fingerprint, ">f4"), abs=1e-6
        )


def test_a_killed_step_is_read_from_its_journal():
    _, dump = dump_of("killed")
    assert [call.module for call in dump.calls if call.kind == "module"] == ["0", "1", ""]
    assert compare(STORED / "killed", STORED / "pytorch_statistics").verdict == "inconclusive"


@pytest.mark.parametrize(("kind", "blamed"), [("pytorch_md5", []), ("mindspore_tensor", ["1"]), ("mindtorch", [])])
def test_they_are_diagnosed_as_they_were(kind, blamed):
    result = compare(STORED / kind, STORED / "pytorch_tensor")
    assert result.verdict != "inconclusive"
    assert [cause.module for cause in result.causes] == blamed
