"""The checker's work for one rank. All of its state is on disk, so a checker that is killed goes on where it was.

A message's file is removed only after its call has a row in the result file, and a call that has a row is not judged
again.
"""

import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec

from msprobe_core.check.calls.cases import UNKNOWN_OP
from msprobe_core.check.calls.serialisation import read_content, verify
from msprobe_core.check.offline import scripts_folder
from msprobe_core.check.online.messages import Message, waiting_files
from msprobe_core.check.online.settings import CHECKER_STATE
from msprobe_core.check.output.result_files import RESULT_STEM, ResultFiles
from msprobe_core.check.settings import CheckSettings
from msprobe_core.check.workers.pool import WorkerPool
from msprobe_core.dump.names import file_name
from msprobe_core.dump.parser import Damaged
from msprobe_core.io.atomic import replacing


class RankProgress:
    def __init__(
        self,
        rank: int,
        inbox: Path,
        out: Path,
        settings: CheckSettings,
        pool: WorkerPool,
        say: Callable[[str], None],
    ) -> None:
        self.results: dict[str, ResultFiles] = {}
        """By run. There is more than one if the job was started again."""
        self.sources: dict[str, str] = {}
        """The line of each call that failed."""
        self.refused = 0
        self._rank, self._inbox, self._out, self._settings = rank, inbox, out, settings
        self._pool, self._say = pool, say
        self._held = out / CHECKER_STATE / f"held{rank}"
        """The forward calls that wait for their gradients."""
        self._end = self._held / "end"
        self._held.mkdir(parents=True, exist_ok=True)
        if self._end.exists():
            self._results_of(_read(self._end))

    @property
    def finished(self) -> bool:
        return self._end.exists() and not waiting_files(self._inbox)

    def scripts(self, files: ResultFiles) -> Path:
        return scripts_folder(files.path, Path(self._settings.error_data_path or self._out))

    def take(self, path: Path) -> None:
        """Deal with the next message in the inbox."""
        try:
            if (size := path.stat().st_size) > self._settings.max_call_mb * 2**20:
                raise ValueError(f"it is oversized: {size / 2**20:.1f} MB is more than `max_call_mb`")
            verify(path)
            message = _read(path)
        except ValueError as reason:
            self.refused += 1
            self._say(f"refused the message {path.name} from rank {self._rank}: {reason}.")
            path.unlink()
            return
        held = self._held / file_name(f"{message.run}-{message.call}", ".call")
        self._end.unlink(missing_ok=True)
        if message.kind in ("step", "end"):
            for forward in sorted(self._held.glob("*.call"), key=lambda file: file.stat().st_mtime_ns):
                self._judge(forward)
        if message.kind == "end":
            self._results_of(message)
            _move(path, self._end)
        elif message.kind == "forward" and message.awaits_backward:
            _move(path, held)
        elif message.kind == "forward":
            self._judge(path)
        elif message.kind == "backward" and held.exists():
            self._judge(held, path)
        path.unlink(missing_ok=True)

    def _judge(self, forward: Path, *backward: Path) -> None:
        message = _read(forward)
        files = self._results_of(message)
        if message.call not in files.rows:
            case = message.case([_read(path).record for path in backward], [str(path) for path in (forward, *backward)])
            verdict = self._pool.check(case, self.scripts(files) / file_name(case.name, ""))
            files.add(case.name, verdict)
            if verdict.failed:
                self.sources[case.name] = case.source
                self._say(f"rank {self._rank}: {case.name} fails: {verdict.message}.")
            elif verdict.message.startswith(UNKNOWN_OP):
                self._say(f"refused a call from rank {self._rank}: {verdict.message}.")
        forward.unlink()

    def _results_of(self, message: Message) -> ResultFiles:
        if message.run not in self.results:
            path = self._out / f"{RESULT_STEM}{message.run}_rank{self._rank}.csv"
            self.results[message.run] = ResultFiles(path, message.framework)
        return self.results[message.run]


def _read(path: Path) -> Message:
    try:
        message = msgspec.convert(read_content(path), Message)
        _ = message.record  # a damaged one is refused on arrival
        return message
    except (msgspec.ValidationError, Damaged, RecursionError, OverflowError, TypeError) as error:
        raise ValueError(f"it is damaged: {error}") from None


def _move(source: Path, target: Path) -> None:
    with replacing(target) as partial:
        try:
            partial.hardlink_to(source)
        except OSError:  # another file system
            shutil.copyfile(source, partial)
