import json
from contextlib import contextmanager
from itertools import count

import pytest

from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump


class Run:
    """A debugger and what it has written."""

    def __init__(self, folder, config):
        from msprobe.pytorch import PrecisionDebugger

        self.path = folder
        self.config = folder.with_suffix(".json")
        self.config.write_text(json.dumps({"level": "mix", "dump_path": str(folder), **config}))
        self.debugger = PrecisionDebugger(self.config)

    @contextmanager
    def step(self, *args, **options):
        self.debugger.start(*args, **options)
        try:
            yield self
        finally:
            self.debugger.stop()
            self.debugger.step()

    def dump(self, step=-1):
        dump = read_dump(find_dumps(self.path)[step].path)
        assert not dump.problems
        return dump

    def calls(self, step=-1):
        """The records by name, without the frames."""
        return {call.name: call for call in self.dump(step).calls if not call.is_frame}

    def tensor(self, row, step=-1):
        import torch

        return torch.load(self.dump(step).folder / "dump_tensor_data" / f"{row}.pt")


@pytest.fixture
def recording(tmp_path):
    """Makes a `Run` with the given configuration, at level mix unless that says otherwise."""
    runs, numbers = [], count()

    def make(**config):
        runs.append(Run(tmp_path / f"dump{next(numbers)}", config))
        return runs[-1]

    yield make
    for run in runs:
        run.debugger.close()
