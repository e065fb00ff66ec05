import pytest

LOADED = """
import sys
from msprobe_core.cli import main
try:
    main(sys.argv[1:])
except SystemExit:
    pass
print("loaded:", sorted({"torch", "mindspore", "pandas"} & sys.modules.keys()))
"""
WITHOUT = """
import sys
sys.modules[sys.argv[1]] = None
import {}
"""


def distribution(folder, name, entry_point=""):
    info = folder / f"{name.replace('-', '_')}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[msprobe]\n{entry_point}\n")


def test_help_begins_with_the_main_job(cli):
    text = cli("--help").stdout
    assert text.index("Find why two runs differ:\n  diagnose") < text.index("Check single operators:\n  acc_check")


def test_dir_lists_the_public_names_and_imports_none(python):
    code = "import sys, msprobe; assert dir(msprobe) == sorted(msprobe.__all__); assert 'numpy' not in sys.modules"
    python("-c", code)


def test_help_and_compare_load_no_framework(python, peer_samples):
    sample = peer_samples / "26.2.0" / "torch_tensor_mix"
    assert "loaded: []" in python("-c", LOADED, "--help").stdout
    shown = python("-c", LOADED, "compare", "-tp", sample / "target", "-gp", sample / "golden").stdout
    assert "DIVERGED" in shown and "loaded: []" in shown


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["compre"], "Did you mean 'compare'?"),
        (["offline_dump"], "a command of mindstudio-probe that msprobe lacks"),
        (["overflow_check", "-i", "dump", "--chek"], "Did you mean '--check'?"),
        (["overflow_check", "-i", "nowhere"], "nowhere does not exist"),
    ],
)
def test_bad_input_gets_one_message(cli, words, message):
    done = cli(*words, status=2)
    assert message in done.stderr and len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize(("module", "package"), [("pytorch", "msprobe_torch"), ("mindspore", "msprobe_mindspore")])
def test_a_missing_backend_says_what_to_install(python, module, package):
    done = python("-c", WITHOUT.format(f"msprobe.{module}"), package, status=1)
    assert f"pip install . ./plugins/{package}" in done.stderr


def test_doctor_names_what_it_finds_and_what_is_in_the_way(tmp_path, cli):
    distribution(tmp_path, "mindstudio-probe")
    distribution(tmp_path, "broken-plugin", "broken = broken_plugin")
    distribution(tmp_path, "misspelt-plugin", "misspelt = misspelt_plugin")
    (tmp_path / "broken_plugin.py").write_text("raise RuntimeError('no driver')")
    (tmp_path / "misspelt_plugin.py").write_text(
        "from msprobe_core.hookspecs import hookimpl\n@hookimpl\ndef msprobe_comparator(): ..."
    )
    shown = cli("doctor").stdout
    assert "pytorch: torch 2.13.0" in shown and "mindspore: mindspore 2.10.0" in shown
    assert "the plugin broken failed to load: RuntimeError: no driver" in shown
    assert "the plugin misspelt failed to load" in shown
    assert "mindstudio-probe 1.0 is installed here too" in shown
