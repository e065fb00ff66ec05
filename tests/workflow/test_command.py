import json
import re
import textwrap

import pytest

from msprobe import MsprobeError, compare
from msprobe_core.workflow import peer_interface
from tests.workflow.dumps import chain, verdict_in


@pytest.fixture(autouse=True)
def runs(tmp_path):
    for step in range(2):
        for rank in range(2):
            chain(tmp_path / "target", step, rank, fault=1 if (step, rank) == (1, 1) else None)
            chain(tmp_path / "golden", step, rank)


def names(folder):
    return sorted(re.sub(r"_\d{14,}", "", path.name) for path in folder.iterdir())


def test_the_verdict_is_printed_and_written_without_a_framework(python, tmp_path):
    done = python("-X", "importtime", "-m", "msprobe", "compare", "-tp", "target", "-gp", "golden", "--check", status=1)
    assert done.stdout.startswith("DIVERGED: the first cause is in b (forward, step 1, rank 1)")
    assert re.search(r"/nowhere/model.py:7\s+y = layer\(x\)", done.stdout)
    assert not re.search(r"\| +(torch|mindspore|pandas|distributed|xlsxwriter|yaml)$", done.stderr, re.M)
    tables = [f"compare_result_step{step}_rank{rank}.csv" for step in range(2) for rank in range(2)]
    assert names(tmp_path / "output") == [*tables, "layers.csv", "report.html", "verdict.json"]
    assert verdict_in(tmp_path / "output")["causes"][0]["record"] == "Torch.sin.1.forward"


def test_steps_and_ranks_are_chosen(compare_dumps, tmp_path):
    assert "IDENTICAL" in compare_dumps("--check", "--step", "0-1", "--rank", "0,5").out
    assert "DIVERGED" in compare_dumps("--step", "1", "--rank", "0", "1").out
    assert names(tmp_path / "out")[:2] == ["compare_result_rank0.csv", "compare_result_rank1.csv"]
    assert "--rank cannot hold 'x'" in compare_dumps("--rank", "x", status=2).err
    assert compare(tmp_path / "target", tmp_path / "golden", steps=1, ranks="1").coverage.paired == 6


def test_noise_and_exact_reach_the_diagnosis(compare_dumps, tmp_path):
    assert "DIVERGED" not in compare_dumps("--noise", "target").out
    path = tmp_path / "target/step0/rank0/dump.json"
    dump = json.loads(path.read_text())
    dump["data"]["Torch.sin.0.forward"]["output"][0]["Norm"] *= 1 + 1e-7
    path.write_text(json.dumps(dump))
    compare_dumps("--step", "0", "--check")
    compare_dumps("--step", "0", "--check", "--exact", status=1)


def test_earlier_results_are_kept_and_never_taken_for_new_ones(command, compare_dumps, tmp_path):
    compare_dumps("--xlsx", "-da")
    earlier = names(tmp_path / "out")
    (tmp_path / "out/notes.txt").write_text("mine")
    compare_dumps("--step", "0", "--rank", "0")
    assert names(tmp_path / "out") == [
        "compare_result_rank0.csv",
        "earlier",
        "layers.csv",
        "notes.txt",
        "report.html",
        "verdict.json",
    ]
    assert [names(shelf) for shelf in tmp_path.glob("out/earlier/*")] == [earlier]
    assert "Did you mean 'target'" in command("compare", "-tp", "targte", "-gp", "golden", "-o", "out", status=2).err
    assert names(tmp_path / "out") == ["earlier", "notes.txt"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["-m", "atb"], "--mode atb is a mode of mindstudio-probe that msprobe lacks"),
        (["-fr", "rules.json"], "offline inference"),
        (["--exacct"], "Did you mean '--exact'"),
        (["--workers", "0"], "Give 1 or more"),
        (["-o", "target/step0/rank0/dump.json"], "is a file"),
        (["-dm", "absent.yaml"], "Cannot read absent.yaml"),
        (["-i", "compare.json"], "not both"),
    ],
)
def test_bad_options(compare_dumps, tmp_path, args, message):
    assert message in compare_dumps(*args, status=2).err
    assert not (tmp_path / "out").exists()


def test_the_peers_flags_are_accepted(command, compare_dumps, tmp_path):
    assert "DIVERGED" in compare_dumps("-m", "auto", "-fm", "-tensor_log", "-am", "-cm", "-lm").out
    paths = {"npu_path": "target/step1/rank1/dump.json", "bench_path": "golden/step1/rank1/dump.json"}
    (tmp_path / "compare.json").write_text(json.dumps({**paths, "stack_path": "x", "is_print_compare_log": True}))
    assert "DIVERGED" in command("-f", "pytorch", "compare", "-i", "compare.json", "-o", "old", "-s", "-c", "-f").out
    assert names(tmp_path / "old")[:2] == ["compare_result.csv", "compare_result.xlsx"]
    (tmp_path / "compare.json").write_text(json.dumps({**paths, "common": True}))
    assert "msprobe lacks" in command("compare", "-i", "compare.json", status=2).err


def test_the_peers_python_functions(python, tmp_path):
    script = """
        import sys
        from msprobe.pytorch import *
        assert "msprobe_core.compare.combine.diagnosis" not in sys.modules
        from msprobe.pytorch.compare.pt_diff_analyze import pt_diff_analyze
        import msprobe.pytorch.compare.distributed_compare as module
        from msprobe.pytorch import compare

        assert module.compare_distributed is compare_distributed
        for rank in range(2):
            paths = {f"{key}_json_path": f"{run}/step1/rank{rank}/dump.json" for key, run in RUNS}
            compare(paths, "one", stack_mode=True, suffix=f"_rank{rank}")
        compare_distributed("target/step1", "golden/step1", "all", fuzzy_match=True)
        pt_diff_analyze("target/step1", "golden/step1", "first", True)
    """
    done = python("-c", "RUNS = [('npu', 'target'), ('bench', 'golden')]" + textwrap.dedent(script))
    assert re.findall(r"^[A-Z]{5,}", done.stdout, re.M) == ["IDENTICAL", *["DIVERGED"] * 3]
    for folder, suffix in (("one", "xlsx"), ("all", "xlsx"), ("first", "json")):
        assert {f"compare_result_rank{rank}.{suffix}" for rank in range(2)} <= set(names(tmp_path / folder))


def test_the_peers_options(tmp_path):
    row = "Torch.sin.0.forward.input.0"
    runs = tmp_path / "target/step0", tmp_path / "golden/step0", tmp_path / "out"
    rows = peer_interface.compare_distributed(*runs, data_mapping={row: None}, cell_mapping=True).rows()
    assert set(rows[rows["Bench Name"] == "N/A"]["NPU Name"]) == {row}
    with pytest.raises(MsprobeError, match="Did you mean 'fuzzy_match'"):
        peer_interface.compare_distributed(*runs, fuzy_match=True)


def test_a_suffix_sets_aside_its_own_earlier_tables_only(tmp_path):
    runs = tmp_path / "target/step0", tmp_path / "golden/step0", tmp_path / "out"
    for suffix in ("_a", "_b", "_a"):
        peer_interface.compare_distributed(*runs, suffix=suffix, xlsx=False)
    tables = [name for name in names(tmp_path / "out") if name.startswith("compare")]
    assert tables == [f"compare_result_{suffix}_rank{rank}.csv" for suffix in "ab" for rank in range(2)]


def test_a_notebook_shows_the_verdict(tmp_path):
    result = compare(tmp_path / "target", tmp_path / "golden")
    assert "Torch.sin.1.forward" in result._repr_html_()
    assert repr(result).startswith("<Comparison: diverged, first cause in 'b'")
