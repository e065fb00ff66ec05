"""`random_save`: list each random draw of a program, with its stack."""

import os
from contextlib import ExitStack
from pathlib import Path

from msprobe_core.record.random_draws import DrawLog, watch_draws
from msprobe_torch.hooks import TorchHooks

_watching = ExitStack()  # of the last call; it holds for the process


def random_save(output_path: str | os.PathLike[str] = "./output") -> None:
    """Append each later draw of Python, NumPy and PyTorch, dropout included, to a CSV file in `output_path`."""
    hooks = TorchHooks()
    _watching.close()
    _watching.enter_context(watch_draws(hooks, DrawLog(hooks, Path(output_path).expanduser()).add))
