"""The process in which ops run, so that one that crashes or hangs costs only its own verdict.

It reads one JSON request a line and answers each with one line. The first request sets it up.
"""

import json
import os
import sys
import threading
import time
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec

from msprobe_core.check.calls.cases import RecordedCall
from msprobe_core.check.criteria.call_check import judge, reason_of
from msprobe_core.check.reference.lookup import References
from msprobe_core.check.reference.operators import load_operators
from msprobe_core.check.reference.replay import replay
from msprobe_core.errors import MsprobeError
from msprobe_core.plugins import Plugins


def main() -> None:
    # What an op prints must not get between the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    warnings.simplefilter("ignore")
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()

    def answer(**content: Any) -> None:
        print(json.dumps(content), file=answers, flush=True)

    try:
        service = _Service(**json.loads(sys.stdin.readline()))
    except Exception as error:
        answer(failure=str(error) if isinstance(error, MsprobeError) else f"{type(error).__name__}: {error}")
        return
    answer(device=service.operators.device if service.operators else "cpu")
    for line in sys.stdin:
        try:
            answer(result=service.serve(**json.loads(line)))
        except Exception as error:
            answer(skipped=reason_of(error))


class _Service:
    def __init__(self, imports: list[str], framework: str | None, device: str, judges: bool, jit: bool = False) -> None:
        if imports:
            sys.path.append(str(Path.cwd()))
        for module in imports:
            import_module(module)
        plugins = Plugins()
        self.operators = load_operators(plugins, framework, device) if framework else None
        if jit and self.operators is not None:
            self.operators.compile_just_in_time()
        self._references = References(plugins) if judges else None

    def serve(self, verb: str, case: dict[str, Any], file: str, standard: str) -> Any:
        if verb == "replay":
            assert self.operators is not None
            return replay(RecordedCall.from_json(case), self.operators, Path(file)).to_json()
        assert self._references is not None
        if verb == "find":
            return callable(self._references.find(RecordedCall.from_json(case)))
        return msgspec.to_builtins(
            judge(RecordedCall.from_json(case), self._references, standard, Path(file)), enc_hook=float
        )


def _end_with_parent(parent: int) -> None:
    """An op that hangs would keep this process from ever seeing its input end."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
