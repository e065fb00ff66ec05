"""The output folder of a tool that writes without a debugger."""

import os
from pathlib import Path

from msprobe_core.dump.run_folder import RunFiles, RunFolder
from msprobe_core.record.backend import HookManager, count_ranks, has_launcher


def claim_folder(root: Path, hooks: HookManager, files: RunFiles) -> RunFolder:
    """This rank's claim on `root`. An earlier run there moves to `earlier/`, with all its ranks."""
    world_size = count_ranks(hooks)
    # Processes that are only told their rank, and form no group, do not know how many they are.
    is_open_ended = world_size == 1 and has_launcher()
    job = os.getppid() if world_size > 1 else os.getpid()
    return RunFolder(root, hooks.rank(), lambda rank: is_open_ended or rank < world_size, job, files)
