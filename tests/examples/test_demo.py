import json

from tests.conftest import ROOT


def test_the_demo_names_the_layer_the_setting_and_the_line(python, tmp_path):
    shown = python(ROOT / "examples" / "demo" / "run.py", "out").stdout
    cause = json.loads((tmp_path / "out" / "result" / "verdict.json").read_text())["causes"][0]
    assert (cause["module"], cause["phase"]) == ("blocks.0.mlp_norm", "forward")
    assert "1e-07" in cause["message"]
    assert cause["message"] in shown
    file, line = cause["source"].rsplit(":", 1)
    assert "self.mlp_norm(" in (tmp_path / file).read_text().splitlines()[int(line) - 1]
