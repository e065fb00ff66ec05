"""A stranger's backend: installed by pip into a folder of its own, and found by its entry point alone."""

import json
import os
import shutil

from tests.conftest import ROOT

EXAMPLE = ROOT / "examples" / "numpy_backend"


def test_an_installed_backend_records_conforms_and_adds_its_comparator(python, cli, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "source")
    python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", "site", "./source")
    for script in ("train.py", "test_conformance.py"):
        shutil.copy(EXAMPLE / script, tmp_path)
    installed = {"PYTHONPATH": os.pathsep.join((str(ROOT), str(tmp_path / "site")))}

    python("-m", "pytest", "test_conformance.py", env=installed)
    python("train.py", env=installed)
    cli("compare", "-tp", "target", "-gp", "golden", "-o", "without", "--check")
    cli("compare", "-tp", "target", "-gp", "golden", "-o", "with", "--check", env=installed, status=1)
    (cause,) = json.loads((tmp_path / "with" / "verdict.json").read_text())["causes"]
    assert "chooses another class" in cause["message"]
    assert "train.py:" in cause["source"]


def test_the_tutorial_shows_the_examples_own_code():
    tutorial = (ROOT / "docs" / "backends.md").read_text()
    code = "".join(path.read_text() for pattern in ("*.py", "*.toml") for path in sorted(EXAMPLE.parent.rglob(pattern)))
    blocks = [block.partition("\n")[2] for block in tutorial.split("```")[1::2] if block.startswith(("python", "toml"))]
    assert len(blocks) >= 6
    for block in blocks:
        assert block in code
