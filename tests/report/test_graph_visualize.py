import json

import pytest

from msprobe_core.cli import main


def visualize(*args):
    return main(["graph_visualize", *map(str, args)])


def test_one_dump_shows_where_nan_first_appears(cli, explore, runs, tmp_path):
    done = cli("graph_visualize", "-tp", runs / "nan", "-o", "out", "-oc")
    assert "NaN is made from finite inputs" in done.stdout
    page = explore(tmp_path / "out" / "report.html")
    assert page.inner_text("h1") == "NaN or Inf first appears in Torch.log.0.forward"
    assert "self.spell(block(x))" in page.inner_text(".cause pre")
    assert page.inner_text(".row.guilty").split()[:5] == ["log", "[4,", "8]", "◆", "NaN"]
    assert page.locator("#details table:has-text('with 32 NaN') .values").count() == 0, "NaN alone has no statistics"
    page.click("[data-filter=differs]")
    assert page.locator(".row:not(.around)").count() > 5
    assert page.locator(".row:has-text('NaN')").count() == page.locator(".row:not(.around)").count()


def test_one_dump_shows_magnitudes(explore, runs, tmp_path):
    assert visualize("-tp", runs / "slow", "-o", tmp_path, "--step", 1) == 0
    page = explore(tmp_path / "report.html")
    assert page.inner_text("#verdict") == "✓ Finite"
    assert page.locator("#grid").count() == 0
    loss = json.loads((runs / "slow/step1/rank0/dump.json").read_text())["data"]["Tensor.sum.0.forward"]["output"][0]
    assert float(page.inner_text(".row:has-text('sum')").split()[3]) == pytest.approx(loss["Max"], 1e-3)


def test_a_dump_of_structure_claims_nothing_of_values(explore, runs, tmp_path):
    assert visualize("-tp", runs / "structure", "-o", tmp_path) == 0
    page = explore(tmp_path / "report.html")
    assert page.inner_text("#verdict") == "No values"
    assert page.locator(".row:has-text('blocks.')").count() == 3


def test_two_dumps_with_the_peers_flags(cli, explore, runs, tmp_path):
    flags = ["-lm", "-oc", "-fm", "-tensor_log", "-progress_log", "--file_type", "db"]
    done = cli("graph_visualize", "-tp", runs / "epsilon", "-gp", runs / "golden", "-o", "out", *flags)
    assert "DIVERGED" in done.stdout
    assert "blocks.1.norm" in explore(tmp_path / "out" / "report.html").inner_text("h1")


def test_the_older_command_reads_its_paths_from_a_file(runs, tmp_path, capsys):
    paths = {"npu_path": str(runs / "epsilon"), "bench_path": str(runs / "golden"), "is_print_compare_log": True}
    (tmp_path / "compare.json").write_text(json.dumps(paths), encoding="utf-16")
    assert main(["-f", "pytorch", "graph", "-i", str(tmp_path / "compare.json"), "-o", str(tmp_path / "out")]) == 0
    assert "DIVERGED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "Give the dump to show with -tp"),
        (["-tp", "goldne"], "Did you mean 'golden'?"),
        (["-tp", "golden", "--rank", "7"], "none of the chosen steps and ranks"),
        (["-i", "golden/step0/rank0/dump.json"], "must name a dump"),
        (["-i", "compare.json", "-tp", "golden"], "not both"),
    ],
)
def test_bad_input(runs, tmp_path, monkeypatch, capsys, args, message):
    monkeypatch.chdir(runs)
    assert visualize(*args, "-o", tmp_path / "out") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
