import gc
from types import SimpleNamespace

import pytest

from msprobe_core.cli import main


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Run the command line in this process, in the test's folder. Returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "400")

    def run(*args, status=0):
        found = main(list(map(str, args)))
        gc.unfreeze()
        out, err = capsys.readouterr()
        assert status in (None, found), out + err
        return SimpleNamespace(status=found, out=out, err=err)

    return run


@pytest.fixture
def compare_dumps(command):
    """`msprobe compare` of `target` and `golden` in the test's folder, into `out`."""
    return lambda *args, **options: command("compare", "-tp", "target", "-gp", "golden", "-o", "out", *args, **options)
