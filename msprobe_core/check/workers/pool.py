"""Give each call its verdict, in parallel: skip it with a reason, or have it replayed and judged by workers."""

from __future__ import annotations

import os
import queue
import shutil
import sys
import tempfile
from concurrent.futures import CancelledError
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from msprobe_core.check.calls.cases import INNER_DROPOUT, Excuse, RecordedCall, Unjudgeable
from msprobe_core.check.criteria.verdicts import CallVerdict
from msprobe_core.check.output.reproduce import Scripts
from msprobe_core.check.plan import CheckPlan
from msprobe_core.check.reference.lookup import REFERENCE_FRAMEWORK
from msprobe_core.check.reference.operators import parse_device
from msprobe_core.check.workers.supervisor import Worker, WorkerLost

_TORCH_PYTHON = "MSPROBE_TORCH_PYTHON"
_TORCH_ADVICE = (
    " References are computed with PyTorch: install msprobe-torch here, or set the variable"
    f" {_TORCH_PYTHON} to a Python that has it."
)


class WorkerPool:
    """A context manager. `check` may be called from many threads, and waits for a free slot."""

    def __init__(self, plan: CheckPlan) -> None:
        self.plan = plan
        self._scripts = Scripts(plan.imports, plan.repeats)
        self._cleanup = ExitStack()
        self._free: queue.LifoQueue[_Slot] = queue.LifoQueue()
        self._all: list[_Slot] = []

    def __enter__(self) -> WorkerPool:
        for index in range(self.plan.workers):
            folder = Path(
                self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="msprobe-", ignore_cleanup_errors=True))
            )
            self._all.append(_Slot(self.plan, self.plan.devices[index % len(self.plan.devices)], folder))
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
        return sorted({device for slot in self._all for device in slot.replayed_on})

    def check(self, case: RecordedCall, script_folder: Path | None) -> CallVerdict:
        """A failure's script and tensors go into `script_folder`."""
        if reason := self.plan.reason_to_skip(case):
            return _skipped(case, reason)
        slot = self._free.get()
        try:
            judged, verdict = slot.check(case)
            if (verdict.failed or (case.script_for and verdict.findings)) and script_folder is not None:
                self._scripts.write(script_folder, judged, verdict, slot.evidence)
            return verdict
        finally:
            slot.clear()
            self._free.put(slot)


def _skipped(case: RecordedCall, reason: str) -> CallVerdict:
    return CallVerdict("SKIP", "SKIP" if case.backward else "N/A", reason)


class _Slot:
    """The workers for one call at a time. PyTorch replays where it judges; other frameworks get a process apart."""

    def __init__(self, plan: CheckPlan, device: str, folder: Path) -> None:
        self.replayed_on: set[str] = set()
        self.evidence = folder / "evidence"
        self._plan, self._device, self._replayed = plan, device, folder / "replayed"
        setup: dict[str, Any] = {"imports": [], "framework": None, "device": "cpu", "judges": True}
        self.judge = Worker(os.environ.get(_TORCH_PYTHON) or sys.executable, setup, plan.threads, _TORCH_ADVICE)
        self._replayers: dict[str, Worker] = {}
        self._closed = False

    def check(self, case: RecordedCall) -> tuple[RecordedCall, CallVerdict]:
        """The record that was judged, and its verdict."""
        judged, verdict = self._check(case, replays=self._plan.replay or not case.has_results)
        if verdict.message == INNER_DROPOUT and self._has_device_of(case):
            judged, verdict = self._check(case, replays=True)
            verdict.message = verdict.message or Excuse.REPLAYED_WITHOUT_DROPOUT.value
        return judged, verdict

    def _has_device_of(self, case: RecordedCall) -> bool:
        if case.framework != REFERENCE_FRAMEWORK:  # another framework need not be installed here
            return False
        replayer = self._replayer(case.framework)
        replayer.start()
        return parse_device(replayer.device)[0] == parse_device(str(case.environment.get("device")))[0]

    def _check(self, case: RecordedCall, replays: bool) -> tuple[RecordedCall, CallVerdict]:
        judge = self.judge
        try:
            if replays:
                replayer = self._replayer(case.framework)
                judge = replayer if case.framework == REFERENCE_FRAMEWORK else judge
                self._ask(judge, "find", case, self.evidence)  # only a name that has a reference is ever run
                replayer.start()
                self.replayed_on.add(replayer.device)
                case = replace(case, environment={"device": replayer.device})
                try:
                    case = RecordedCall.from_json(self._ask(replayer, "replay", case, self._replayed))
                except WorkerLost as loss:
                    return case, CallVerdict("error", "N/A", f"it {loss} on {replayer.device}")
            return case, msgspec.convert(self._ask(judge, "judge", case, self.evidence), CallVerdict)
        except WorkerLost as loss:
            return case, _skipped(case, f"its reference {loss}")
        except Unjudgeable as reason:
            return case, _skipped(case, str(reason))

    def _ask(self, worker: Worker, verb: str, case: RecordedCall, file: Path) -> Any:
        request = {"verb": verb, "case": case.to_json(), "file": str(file), "standard": self._plan.standard}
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
            self._replayers[framework] = Worker(sys.executable, setup, self._plan.threads)
        return self._replayers[framework]

    def clear(self) -> None:
        self._replayed.unlink(missing_ok=True)
        shutil.rmtree(self.evidence, ignore_errors=True)

    def close(self) -> None:
        self._closed = True
        for worker in (self.judge, *self._replayers.values()):
            worker.close()
