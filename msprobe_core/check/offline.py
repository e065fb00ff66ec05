"""Check the calls of a dump."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msprobe_core.check.calls.cases import Excuse, RecordedCall, cases_of
from msprobe_core.check.criteria.verdicts import CallVerdict
from msprobe_core.check.output.result_files import RESULT_STEM, ResultFiles
from msprobe_core.check.workers.pool import WorkerPool
from msprobe_core.dump.names import file_name
from msprobe_core.dump.records import Dump
from msprobe_core.errors import MsprobeError


def checkable_cases(dump: Dump) -> list[RecordedCall]:
    cases = cases_of(dump)
    if not cases:
        raise MsprobeError(
            f"{dump.folder} holds no API calls. Record with the task `tensor` or `statistics` at level L1 or mix."
        )
    return cases


def scripts_folder(result: Path, root: Path | None = None) -> Path:
    """Where the scripts and tensors of the failures in a result file go."""
    return (root or result.parent) / f"ut_error_data{result.stem.removeprefix(RESULT_STEM)}"


def check_cases(
    cases: list[RecordedCall],
    pool: WorkerPool,
    files: ResultFiles,
    scripts: Path,
    by_values: bool,
    advance: Callable[[], None],
) -> None:
    """Add the calls that the result file lacks. Without `by_values`, calls of equal shapes count as one."""
    if unknown := files.rows.keys() - {case.name for case in cases}:
        raise MsprobeError(f"{files.path} is from another dump: this one has no {min(unknown)}. Start a new check.")
    left = [case for case in cases if case.name not in files.rows]
    for case, first, verdict in verdicts_of(left, pool, scripts, by_values):
        if first is not case and not by_values:
            verdict = CallVerdict("SKIP", message=f"{Excuse.FILTERED.value} ({first.name})")
        files.add(case.name, verdict)
        advance()


def verdicts_of(
    cases: list[RecordedCall], pool: WorkerPool, scripts: Path | None, by_values: bool = True
) -> Iterator[tuple[RecordedCall, RecordedCall, CallVerdict]]:
    """Each call in order, the first call that is identical to it, and their verdict."""
    threads = ThreadPoolExecutor(pool.plan.workers)
    try:
        firsts = {}
        for key, case in (keyed := [(_key(case, pool, by_values), case) for case in cases]):
            if key not in firsts:
                folder = scripts and scripts / file_name(case.name, "")
                firsts[key] = case, threads.submit(pool.check, case, folder)
        for key, case in keyed:
            yield case, firsts[key][0], firsts[key][1].result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _key(case: RecordedCall, pool: WorkerPool, by_values: bool) -> str:
    return case.name if pool.plan.reason_to_skip(case) else case.identity(by_values)
