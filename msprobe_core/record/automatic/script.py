"""Run a program as `python` would, and follow it into the Python programs that it starts with `subprocess`."""

import linecache
import os
import runpy
import shutil
import sys
from pathlib import Path
from types import ModuleType

_PLAIN_FLAGS = ("-u", "-B", "-O", "-OO")


def run_script(script: str, arguments: list[str], is_module: bool) -> None:
    sys.argv = [script, *arguments]
    sys.path[0] = str(Path.cwd() if is_module else Path(script).resolve().parent)
    _give_runpy_its_source()
    if is_module:
        variables = runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        variables = runpy.run_path(script, run_name="__main__")
    # Python keeps a script's variables until it exits. Freeing a DistributedDataParallel model just after its last
    # collective can hang: its process group waits for a thread that is waiting for the GIL.
    kept = sys.modules["__msprobe_script__"] = ModuleType("__main__")
    vars(kept).update(variables)


def split_command(command: object, skipped: tuple[str, ...]) -> tuple[list[str], list[str]] | None:
    """This Python with its flags, and what it is to run. None for other commands, and for scripts under `skipped`."""
    if not isinstance(command, list | tuple) or not command:
        return None
    words = list(map(os.fsdecode, command))
    found = shutil.which(words[0])
    if found is None or Path(found).parent != Path(sys.executable).parent or not Path(found).samefile(sys.executable):
        return None
    start = next((at for at, word in enumerate(words) if at and word not in _PLAIN_FLAGS), len(words))
    first, second, *_ = *words[start:], "", ""
    is_module = first == "-m" and second.partition(".")[0] not in ("", "msprobe")
    is_script = first.endswith(".py") and not first.startswith(("-", *skipped))
    return (words[:start], words[start:]) if is_module or is_script else None


def _give_runpy_its_source() -> None:
    """Its frames lie under the script's. They have no source where it is frozen, which MindSpore's tracing needs."""
    name = runpy.run_path.__code__.co_filename
    linecache.cache.setdefault(name, (0, None, linecache.getlines(runpy.__file__), name))
