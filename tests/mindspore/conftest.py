import itertools
import json

import pytest

from msprobe.mindspore import PrecisionDebugger
from tests.mindspore.nets import read


@pytest.fixture
def record(tmp_path):
    """Record one step that consists of `run()`, and return its dump. Further options go into the configuration."""
    numbers = itertools.count()

    def record_step(run, model=None, level="mix", task="statistics", **options):
        folder = tmp_path / f"dump{next(numbers)}"
        config = folder.with_suffix(".json")
        config.write_text(json.dumps({"dump_path": str(folder), "level": level, "task": task, task: options}))
        with PrecisionDebugger(config, model=model) as debugger:
            run()
        debugger.close()
        return read(folder)

    return record_step
