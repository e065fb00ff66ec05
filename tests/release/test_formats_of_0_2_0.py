"""What release 0.2.0 stores for the first time. Every later release must open it, and compare it with new runs."""

import json
import shutil

import msgspec
import pytest

import msprobe
from msprobe_core.cli import main
from msprobe_core.compare.verdict import Verdict
from msprobe_core.dump.reader import read_dump
from msprobe_core.golden_runs.archive import unpack
from tests.conftest import ROOT
from tests.release import sample_runs

STORED = ROOT / "tests" / "data" / "0.2.0"


@pytest.mark.parametrize("kind", ["statistics", "fixture"])
def test_a_stored_run_compares_with_a_new_one(kind, tmp_path):
    golden = STORED / kind
    if kind == "fixture":
        unpack((STORED / "fixture.tar.xz").read_bytes(), golden := tmp_path / "golden")
    same = msprobe.compare(sample_runs.record(tmp_path / "same", level="mix"), golden)
    assert same and not same.coverage.golden_only, str(same)
    other = msprobe.compare(sample_runs.record(tmp_path / "other", eps=0.1, level="mix"), golden)
    assert other.verdict == "diverged"


def test_the_statistics_dump_has_the_new_keys():
    path = STORED / "statistics" / "step0" / "rank0" / "dump.json"
    assert all(key in path.read_text() for key in ('"tally"', '"numbers"', '"folded"', '"optimizer_state"', "<text:"))
    dump = read_dump(path)
    sketched = [leaf for call in dump.calls for leaf in call.leaves if "sketch" in leaf.entry]
    assert not dump.problems and sketched and all(dump.sketch(leaf) is not None for leaf in sketched)


def test_a_built_dump_keeps_its_quantiser_and_its_doubt(tmp_path):
    result = msprobe.compare(STORED / "built", sample_runs.build(tmp_path, is_quantised=False))
    assert not result.causes and "int8" in result.details.quantisation()
    assert [doubt.reason for doubt in result.doubts] == ["unseen_code"]


def test_a_verdict_with_an_accepted_cause_is_read():
    verdict = msgspec.convert(json.loads((STORED / "verdict.json").read_text()), Verdict)
    assert verdict.verdict == "close" and verdict.tolerance.accepted[0].module == "norm"


def test_a_mapping_of_weights_is_read():
    target, golden = sample_runs.Tagger(), sample_runs.Tagger()
    target.head.weight.data.zero_()
    sources = msprobe.copy_weights(target, golden, mapping=STORED / "weights.yaml")
    assert target.head.weight.equal(golden.head.weight) and sources["head.weight"].paired_by == "mapping"


def test_a_monitored_run_compares_with_a_new_one(tmp_path, monkeypatch):
    stored = shutil.copytree(STORED / "monitor", tmp_path / "stored")
    new = sample_runs.monitor(tmp_path / "new", monkeypatch.setenv)
    assert main(["monitor", str(stored), "--check", "--no_page"]) == 0
    assert main(["monitor", str(new), str(stored), "-o", str(tmp_path / "out"), "--check"]) == 0


def test_a_pack_with_digests_compares_with_a_new_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = (STORED / "train.sh").read_text()
    for name, text in (("same", script), ("other", script.replace("corpus", "other_corpus"))):
        (tmp_path / "train.sh").write_text(text)
        assert main(["config_check", "-d", "train.sh", "-o", f"{name}.zip"]) == 0
        assert main(["config_check", "-c", str(STORED / "pack.zip"), f"{name}.zip"]) == 0
        assert ("hyperparameters: data" in capsys.readouterr().out) == (name == "other")
