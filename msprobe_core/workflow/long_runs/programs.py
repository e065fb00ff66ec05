"""A user's command, run under `msprobe run` without a shell."""

import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from msprobe_core.errors import MsprobeError
from msprobe_core.io.atomic import write_file

_SHELL_WORDS = frozenset("| || & && ; < > >> 2> 2>&1 &>".split())
_SHOWN_LINES = 15
_EXAMPLE = 'as in "python train.py --lr 0.1" or "torchrun --nproc-per-node 2 train.py"'


@dataclass(frozen=True)
class UserCommand:
    environment: dict[str, str]
    launcher: list[str]
    """All that comes before `-m msprobe run`."""
    program: list[str]
    """The script, or `-m` and a module, and the arguments."""

    @classmethod
    def parse(cls, command: str, option: str) -> "UserCommand":
        try:
            words = shlex.split(command)
        except ValueError as error:
            raise MsprobeError(f"{option} cannot be split into words ({error}). Check its quotes.") from None
        if operators := _SHELL_WORDS.intersection(words):
            raise MsprobeError(f"{option} goes through no shell, so it cannot hold {min(operators)}. Give one command.")
        settings = list(takewhile(re.compile(r"\w+=").match, words))
        words = words[len(settings) :]
        kind = Path(words[0]).name if words else ""
        if not re.fullmatch(r"python[\d.]*|torchrun|msrun", kind):
            raise MsprobeError(f"{option} must begin with python, torchrun or msrun, {_EXAMPLE}.")
        environment = dict(setting.split("=", 1) for setting in settings)
        if not shutil.which(words[0], path=environment.get("PATH")):
            raise MsprobeError(f"{option}: {words[0]} was not found. Give its full path, or activate its environment.")
        start = next((place for place in range(1, len(words)) if _begins_program(words[place:])), None)
        if start is None:
            raise MsprobeError(f"{option} names no script that ends in .py, and no -m MODULE. Write it {_EXAMPLE}.")
        launcher, program = words[:start], words[start:]
        if program[0].endswith(".py") and not Path(program[0]).is_file():
            raise MsprobeError(f"{option}: {program[0]} does not exist. Check the path.")
        if kind == "msrun":  # it takes a module only after `python`, and returns at once unless it joins its workers
            interpreter = launcher.pop() if launcher[-1] in ("python", "python3") else "python"
            launcher += ["--join=True", interpreter]
        return cls(environment, launcher, ["-m", *program[1:]] if program[0] == "--module" else program)

    def run(self, options: Sequence[str], folder: Path, last_step: int | None, watch: Callable[[], int | None]) -> str:
        """Record into `folder`. Returns what to tell of a failure, or an empty text.

        The program is stopped after `last_step`, or after the step that `watch` gives while it runs.
        """
        log, stop_file = folder.with_suffix(".log"), folder.with_suffix(".stop").absolute()
        if last_step is not None:
            write_file(stop_file, str(last_step).encode())
        recorder = ["-m", "msprobe", "run", *options, "-o", str(folder.absolute()), "--stop-file", str(stop_file)]
        with log.open("wb") as output:
            words, environment = [*self.launcher, *recorder, *self.program], os.environ | self.environment
            process = subprocess.Popen(words, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        was_stopped, pause = False, 1.0
        try:
            while not _has_ended(process, pause):
                began = time.monotonic()
                if not was_stopped and (step := watch()) is not None:
                    write_file(stop_file, str(step).encode())
                    was_stopped = True
                pause = max(1.0, 10 * (time.monotonic() - began))  # watching takes a tenth of a core at most
        finally:
            process.terminate()
            process.wait()
            stop_file.unlink(missing_ok=True)
        if process.returncode == 0 or was_stopped:
            return ""
        last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-_SHOWN_LINES:])
        return f"failed with status {process.returncode}. The end of {log}:\n{last_lines}"


def _begins_program(words: list[str]) -> bool:
    if words[0] in ("-m", "--module"):
        return len(words) > 1 and not words[1].startswith("torch.distributed.")
    return words[0].endswith(".py")


def _has_ended(process: subprocess.Popen[bytes], seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True
