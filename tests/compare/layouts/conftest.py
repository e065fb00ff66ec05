import os
import subprocess
import sys

import pytest

from benchmarks.layouts.runs import Run
from tests.conftest import ROOT

RECORD = """
import sys
from pathlib import Path
from benchmarks.layouts.runs import Run, record
record(map(Run, sys.argv[2:]), Path(sys.argv[1]), "L0")
"""


@pytest.fixture(scope="module")
def recorded(request, tmp_path_factory):
    """Records the module's RUNS in one process, which forks their ranks. Gives the folder of a run."""
    store = tmp_path_factory.mktemp("layouts")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join((str(ROOT), os.environ.get("PYTHONPATH", "")))}
    command = [sys.executable, "-c", RECORD, store, *request.module.RUNS]
    done = subprocess.run(command, cwd=store, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return lambda text: Run(text).folder(store, "L0")
