"""Give each call its verdict, in parallel: skip it with a reason, or have it replayed and judged by workers."""

from __future__ import annotations

import os
import queue
import shutil
import sys
import tempfile
from concurrent.futures import CancelledError
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from msprobe_core.check.cases import Case, Unjudgeable, tensor_entries
from msprobe_core.check.families import is_collective, is_uninitialised, plain_name
from msprobe_core.check.processes import Worker, WorkerLost
from msprobe_core.check.references import REFERENCE_FRAMEWORK
from msprobe_core.check.reproduce import Scripts
from msprobe_core.check.verdicts import Verdict

TORCH_PYTHON = "MSPROBE_TORCH_PYTHON"
_TORCH_ADVICE = (
    " References are computed with PyTorch: install msprobe-torch here, or set the variable"
    f" {TORCH_PYTHON} to a Python that has it."
)


@dataclass
class Plan:
    """How calls are checked."""

    replay: bool = False
    """Whether to make calls again even though their results were saved."""
    devices: list[str] = field(default_factory=lambda: ["auto"])
    standard: str = "rounding"
    workers: int = 1
    timeout: float = 300
    imports: list[str] = field(default_factory=list)
    jit: bool = False
    white_list: list[str] = field(default_factory=list)
    black_list: list[str] = field(default_factory=list)


def usual_workers() -> int:
    """Each holds a framework and one call in memory, so more than a few only crowd a machine."""
    return min(_cores(), 8)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_listed(case: Case, words: list[str]) -> bool:
    spellings = {case.op.lower(), plain_name(case.op), f"{case.prefix}.{case.op}".lower(), case.name.lower()}
    return any(word.strip().lower() in spellings for word in words)


class Examiners:
    """A context manager. `examine` may be called from many threads, and waits for a free examiner."""

    def __init__(self, plan: Plan) -> None:
        self.count = plan.workers
        self._plan = plan
        self._scripts = Scripts(plan.imports)
        self._cleanup = ExitStack()
        self._free: queue.LifoQueue[_Examiner] = queue.LifoQueue()
        self._all: list[_Examiner] = []

    def __enter__(self) -> Examiners:
        for index in range(self._plan.workers):
            folder = Path(
                self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="msprobe-", ignore_cleanup_errors=True))
            )
            self._all.append(_Examiner(self._plan, self._plan.devices[index % len(self._plan.devices)], folder))
            self._cleanup.callback(self._all[-1].close)
            self._free.put(self._all[-1])
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start(self) -> None:
        """Fail now, and not at the first call, if references cannot be computed."""
        self._all[-1].judge.start()

    @property
    def replayed_on(self) -> list[str]:
        return sorted({device for examiner in self._all for device in examiner.replayed_on})

    def examine(self, case: Case, script_folder: Path | None) -> Verdict:
        """A failure's script and tensors go into `script_folder`."""
        if reason := self.objection(case):
            return _skipped(case, reason)
        examiner = self._free.get()
        try:
            judged, verdict = examiner.examine(case)
            if verdict.failed and script_folder is not None:
                self._scripts.write(script_folder, judged, verdict, examiner.evidence)
            return verdict
        finally:
            examiner.clear()
            self._free.put(examiner)

    def objection(self, case: Case) -> str:
        """Why a call is skipped unseen; empty if it is not."""
        plan = self._plan
        if is_listed(case, plan.black_list):
            return "it is in `black_list`"
        if plan.white_list and not is_listed(case, plan.white_list):
            return "it is not in `white_list`"
        if is_collective(case.prefix):
            return "it communicates with other ranks"
        if is_uninitialised(case.op):
            return "it computes nothing, and only takes memory"
        if plain_name(case.op) in ("as_strided", "as_strided_scatter"):
            return "it depends on the layout in memory, which is not recorded"
        if "output" not in case.forward and not plan.replay:
            return "its results were not recorded (see `data_mode`)"
        if case.has_results and not plan.replay and not tensor_entries(case.forward["output"]):
            return "it returns no tensor"
        return ""


def _skipped(case: Case, reason: str) -> Verdict:
    return Verdict("SKIP", "SKIP" if case.backward else "N/A", reason)


class _Examiner:
    """The workers for one call at a time. PyTorch replays where it judges; other frameworks get a process apart."""

    def __init__(self, plan: Plan, device: str, folder: Path) -> None:
        self.replayed_on: set[str] = set()
        self.evidence = folder / "evidence"
        self._plan, self._device, self._parcel = plan, device, folder / "replayed"
        self._threads = max(1, _cores() // plan.workers)
        setup: dict[str, Any] = {"imports": [], "framework": None, "device": "cpu", "judges": True}
        self.judge = Worker(os.environ.get(TORCH_PYTHON) or sys.executable, setup, self._threads, _TORCH_ADVICE)
        self._replayers: dict[str, Worker] = {}
        self._closed = False

    def examine(self, case: Case) -> tuple[Case, Verdict]:
        """The record that was judged, and its verdict."""
        judge = self.judge
        try:
            if self._plan.replay or not case.has_results:
                replayer = self._replayer(case.framework)
                judge = replayer if case.framework == REFERENCE_FRAMEWORK else judge
                self._ask(judge, "find", case, self.evidence)  # only a name that has a reference is ever run
                replayer.start()
                self.replayed_on.add(replayer.device)
                case = replace(case, environment={"device": replayer.device})
                try:
                    case = Case(**self._ask(replayer, "replay", case, self._parcel))
                except WorkerLost as fate:
                    return case, Verdict("error", "N/A", f"it {fate} on {replayer.device}")
            return case, msgspec.convert(self._ask(judge, "judge", case, self.evidence), Verdict)
        except WorkerLost as fate:
            return case, _skipped(case, f"its reference {fate}")
        except Unjudgeable as reason:
            return case, _skipped(case, str(reason))

    def _ask(self, worker: Worker, verb: str, case: Case, file: Path) -> Any:
        request = {"verb": verb, "case": vars(case), "file": str(file), "standard": self._plan.standard}
        answer = worker.ask(request, self._plan.timeout)
        if "skipped" in answer:
            raise Unjudgeable(answer["skipped"])
        return answer["result"]

    def _replayer(self, framework: str) -> Worker:
        if self._closed:
            raise CancelledError
        if framework not in self._replayers:
            judges = framework == REFERENCE_FRAMEWORK
            setup = {"imports": self._plan.imports, "framework": framework, "device": self._device, "judges": judges}
            setup["jit"] = self._plan.jit
            self._replayers[framework] = Worker(sys.executable, setup, self._threads)
        return self._replayers[framework]

    def clear(self) -> None:
        self._parcel.unlink(missing_ok=True)
        shutil.rmtree(self.evidence, ignore_errors=True)

    def close(self) -> None:
        self._closed = True
        for worker in (self.judge, *self._replayers.values()):
            worker.close()
