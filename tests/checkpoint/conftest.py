import json
from itertools import count

import pytest
import torch

from msprobe_core.cli import main


@pytest.fixture
def compare(tmp_path, capsys):
    """Compare two checkpoints, each a path or a state dict. Gives the entries that are not equal.

    Afterwards the function has the attributes `is_clear`, `printed` and `left_out`.
    """
    numbers = count()

    def run(golden, target):
        paths = [tmp_path / f"{next(numbers)}.pt" if isinstance(side, dict) else side for side in (golden, target)]
        for side, path in zip((golden, target), paths):
            if isinstance(side, dict):
                torch.save(side, path)
        status = main(["config_check", "-c", *map(str, paths), "-o", str(tmp_path / "out.json"), "--check"])
        printed = capsys.readouterr()
        assert status == printed.out.startswith(("different", "inconclusive")), printed.err
        run.is_clear, run.printed = status == 0, printed.out
        run.left_out = json.loads((tmp_path / "out.left_out.json").read_text())
        entries = json.loads((tmp_path / "out.json").read_text())
        return {name: f"{at['status']}: {at['detail']}" for name, at in entries.items() if at["status"] != "equal"}

    return run


def statuses(found):
    return {name: text.partition(":")[0] for name, text in found.items()}
