"""The runs of the two programs that `msprobe diagnose` makes, each into a folder of its own."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from msprobe_core.dump.trace import TraceReader, find_traces
from msprobe_core.errors import MsprobeError
from msprobe_core.report.long_runs import span
from msprobe_core.workflow import compare
from msprobe_core.workflow.long_runs.programs import UserCommand

_REPORT_EVERY = 15.0  # seconds


class Passes:
    def __init__(
        self, commands: dict[str, UserCommand], folder: Path, options: Sequence[str], say: Callable[[str], None]
    ) -> None:
        """`commands` has those of `golden` and `target`. `options` of `msprobe run` apply to every pass."""
        self._commands, self._folder, self._options, self._say = commands, folder, options, say
        self._count = 0
        self._latest_step = 0
        self._reported = 0.0

    def trace_golden(self, name: str = "golden_trace", last_step: int | None = None) -> Path:
        doing = "tracing the golden program" + ("" if last_step is None else " again, to see if it repeats itself")
        self._succeed("golden", self._run("golden", name, doing, ["--task", "trace"], last_step))
        return self._folder / name

    def trace_target(self, golden: Path) -> Path:
        """It is stopped once it has departed. A failure after that is what the departure has led to."""
        folder = self._folder / "target_trace"
        failure = self._run("target", folder.name, "tracing the target", ["--task", "trace"], None, golden)
        if failure and not _departs(folder, golden):
            self._succeed("target", failure)
        return folder

    def record(self, run: str, name: str, steps: range, doing: str = "in full", options: Sequence[str] = ()) -> Path:
        who = "the target" if run == "target" else "the golden program"
        doing = f"recording step{'s' if len(steps) > 1 else ''} {span(steps)} of {who} {doing}"
        failure = self._run(run, name, doing, ["--step", span(steps), *options], steps[-1])
        if not any((self._folder / name).glob("step*")):  # else the comparison tells what is missing
            self._succeed(run, failure)
        return self._folder / name

    def _run(
        self, run: str, name: str, doing: str, options: list[str], last_step: int | None, golden: Path | None = None
    ) -> str:
        folder = self._folder / name
        self._count += 1
        self._latest_step, self._reported = 0, time.monotonic()
        self._say(f"pass {self._count}: {doing}")
        return self._commands[run].run(
            [*self._options, *options], folder, last_step, lambda: self._watch(folder, golden)
        )

    def _watch(self, folder: Path, golden: Path | None) -> int | None:
        """The step after which to stop. It lies ahead, so that all ranks learn of it in time."""
        has_departed = golden is not None and _departs(folder, golden)
        earlier, self._latest_step = self._latest_step, _latest_step(folder)
        if self._latest_step > earlier and time.monotonic() - self._reported > _REPORT_EVERY:
            self._reported = time.monotonic()
            self._say(f"  at step {self._latest_step}")
        return self._latest_step + 2 + (self._latest_step - earlier) // 4 if has_departed else None

    @staticmethod
    def _succeed(run: str, failure: str) -> None:
        if failure:
            raise MsprobeError(f"The program of --{run} {failure}")


def _departs(target: Path, golden: Path) -> bool:
    try:
        return bool(compare(target, golden).causes)
    except MsprobeError:  # no step has been written yet
        return False


def _latest_step(folder: Path) -> int:
    for path in find_traces(folder).values():
        with closing(TraceReader(path)) as trace:
            return max(trace.places, default=0)
    return 0
