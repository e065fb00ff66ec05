import json
import shutil

from tests.conftest import ROOT
from tests.examples.pages import assert_shows, blocks


def test_the_demo_names_the_layer_the_setting_and_the_line_as_the_readme_shows(python, tmp_path):
    demo = shutil.copytree(ROOT / "examples" / "demo", tmp_path / "examples" / "demo")
    shown = python(demo / "run.py").stdout
    for readme in ("README.md", "README.zh.md"):
        (verdict,) = blocks((ROOT / readme).read_text(), "text")
        assert_shows(shown, verdict)
    cause = json.loads((tmp_path / "output" / "demo" / "result" / "verdict.json").read_text())["causes"][0]
    assert (cause["module"], cause["phase"]) == ("blocks.0.mlp_norm", "forward")
    assert "1e-07" in cause["message"]
    assert cause["message"] in shown
    file, line = cause["source"].rsplit(":", 1)
    assert "self.mlp_norm(" in (tmp_path / file).read_text().splitlines()[int(line) - 1]
