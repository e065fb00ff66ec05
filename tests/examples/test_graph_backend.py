"""A stranger's backend that builds its dumps, and the ten lines with which the tutorial begins."""

import json
import os
import runpy
import shutil

from tests.conftest import ROOT

EXAMPLE = ROOT / "examples" / "graph_backend"
PROGRAM = """
import sys
import numpy as np
from tinygraph import Graph, Node

x, weight = np.random.default_rng(0).normal(size=(2, 8, 8))
graph = Graph([Node("fc", "Project", "x", {"weight": weight * float(sys.argv[1])}, "net.py:3")])
graph(graph(x))
"""


def test_the_tutorial_begins_with_ten_lines_that_name_the_cause(tmp_path, monkeypatch, capsys):
    script = ROOT / "examples" / "compare_arrays.py"
    blocks = (ROOT / "docs" / "backends.md").read_text().split("```")[1::2]
    assert blocks[0] == f"python\n{script.read_text()}"
    assert len([line for line in script.read_text().splitlines() if line]) == 10
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))
    assert "eps is 0.1 here and 1e-05 in the golden run" in capsys.readouterr().out


def test_an_installed_backend_conforms_and_records_a_program(python, cli, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "source")
    python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", "site", "./source")
    shutil.copy(EXAMPLE / "test_conformance.py", tmp_path)
    (tmp_path / "infer.py").write_text(PROGRAM)
    installed = {"PYTHONPATH": os.pathsep.join((str(ROOT), str(tmp_path / "site")))}

    python("-m", "pytest", "test_conformance.py", env=installed)
    cli("run", "-o", "golden", "infer.py", "1", env=installed)
    cli("run", "-o", "target", "infer.py", "2", env=installed)
    cli("compare", "-tp", "target", "-gp", "golden", "-o", "result", "--check", env=installed, status=1)
    verdict = json.loads((tmp_path / "result" / "verdict.json").read_text())
    assert [part["step"] for part in verdict["parts"]] == [0, 1]
    assert (verdict["causes"][0]["module"], verdict["causes"][0]["source"]) == ("fc", "net.py:3")
