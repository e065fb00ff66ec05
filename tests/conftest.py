import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.startup import sitecustomize

ROOT = Path(__file__).parent.parent

# One thread for each test process: the models are tiny, and the test processes share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOG_v", "3")
STARTUP = str(Path(sitecustomize.__file__).parent)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), STARTUP)))
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def python(tmp_path):
    """Run this interpreter in the test's folder. The exit status must be `status`, unless that is None."""

    def run(*args, status=0, env=None, timeout=300):
        path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
        environment = {**os.environ, "PYTHONPATH": path, "COLUMNS": "200", **(env or {})}
        command = [sys.executable, *map(str, args)]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=timeout)
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def cli(python):
    """Run the real `msprobe` command."""
    return lambda *args, **options: python("-m", "msprobe", *args, **options)


@pytest.fixture(scope="session")
def peer_samples():
    return ROOT / "tests" / "data" / "peer"


@pytest.fixture(scope="session")
def unavailable():
    """Skip a test whose system program or model download is absent. In CI that is a failure."""
    return pytest.fail if os.environ.get("CI") else pytest.skip
