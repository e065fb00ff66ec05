"""The checker: takes the calls of a job's ranks until each has finished."""

import shutil
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from msprobe_core.check.online.folder import heartbeat
from msprobe_core.check.online.messages import inbox, waiting_files
from msprobe_core.check.online.rank_progress import RankProgress
from msprobe_core.check.online.settings import CHECKER_STATE
from msprobe_core.check.output.account import is_all_clear
from msprobe_core.check.output.summary import summarise
from msprobe_core.check.plan import CheckPlan
from msprobe_core.check.settings import CheckSettings
from msprobe_core.check.workers.pool import WorkerPool
from msprobe_core.errors import MsprobeError
from msprobe_core.io.cells import printable
from msprobe_core.io.locks import take_lock

_POLL_SECONDS = 0.05
_REPEAT_SECONDS = 60


class _Log:
    """Writes to stderr, but not the same line twice within a minute."""

    def __init__(self) -> None:
        self.refused = 0
        self._said: dict[str, float] = {}

    def say(self, line: str) -> None:
        now = time.monotonic()
        self._said = {said: then for said, then in list(self._said.items()) if now - then < _REPEAT_SECONDS}
        if line not in self._said:
            self._said[line] = now
            sys.stderr.write(f"msprobe: {printable(line)}\n")

    def refuse(self, what: str) -> None:
        self.refused += 1
        self.say(f"refused {what}.")


def serve(settings: CheckSettings, plan: CheckPlan, out: Path) -> bool:
    """Returns whether all was judged and nothing failed."""
    state, log = out.absolute() / CHECKER_STATE, _Log()
    inboxes = {rank: inbox(settings.folder if settings.nfs_path else state, rank) for rank in settings.rank_list}
    threads, done = ThreadPoolExecutor(len(inboxes)), threading.Event()
    with ExitStack() as cleanup:
        cleanup.enter_context(_sole_checker(state))
        for folder in inboxes.values():
            folder.mkdir(exist_ok=True)
        cleanup.callback(threads.shutdown)
        pool = cleanup.enter_context(WorkerPool(replace(plan, workers=min(plan.workers, len(inboxes)))))
        cleanup.callback(done.set)
        ranks = {
            rank: RankProgress(rank, folder, out.absolute(), settings, pool, log.say)
            for rank, folder in inboxes.items()
        }
        if settings.nfs_path:
            cleanup.enter_context(heartbeat(list(inboxes.values())))
        else:
            from msprobe_core.check.online.rpc import listening

            cleanup.enter_context(listening(settings, inboxes, int(settings.max_call_mb * 2**20), log.refuse))
        address = f"{settings.address} with TLS" if settings.tls_path else settings.address
        place = settings.folder if settings.nfs_path else address
        log.say(f"waiting at {place} for rank {', '.join(map(str, inboxes))}.")
        pool.start()
        loops = [threads.submit(_follow, ranks[rank], folder, done) for rank, folder in inboxes.items()]
        while not all(progress.finished for progress in ranks.values()):
            for ended in wait(loops, 2 * _POLL_SECONDS, FIRST_EXCEPTION).done:
                ended.result()
    shutil.rmtree(state)
    return _report(ranks, log.refused)


def _follow(progress: RankProgress, folder: Path, done: threading.Event) -> None:
    while not done.wait(_POLL_SECONDS):
        while files := waiting_files(folder):
            for path in files:
                if done.is_set():
                    return
                progress.take(path)


def _report(ranks: dict[int, RankProgress], refused: int) -> bool:
    for rank, progress in ranks.items():
        for files in progress.results.values():
            print(f"\nRank {rank}: {summarise(files.rows, progress.sources, files.path, progress.scripts(files))}")
    if refused := refused + sum(progress.refused for progress in ranks.values()):
        print(f"\nMessages refused, and so not judged: {refused}.")
    return not refused and all(
        is_all_clear(files.rows) for progress in ranks.values() for files in progress.results.values()
    )


@contextmanager
def _sole_checker(state: Path) -> Iterator[None]:
    state.mkdir(parents=True, exist_ok=True)
    with (state / "lock").open("a") as lock:
        if not take_lock(lock, wait=False):
            raise MsprobeError(f"Another checker is writing to {state.parent}. Stop it, or give another -o.")
        yield
