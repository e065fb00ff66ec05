"""For `msprobe run`: each run of a session is a step."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary, proxy

from onnxruntime import InferenceSession, OrtValue

from msprobe_core.record.building.builder import DumpBuilder
from msprobe_core.record.patching import patched
from msprobe_onnx.feeds import feeds_for
from msprobe_onnx.runner import SessionRunner


class SessionWatch:
    def __init__(self, steps: Any) -> None:
        self._steps = steps
        self._runners: WeakKeyDictionary[InferenceSession, SessionRunner] = WeakKeyDictionary()
        self._thread = threading.local()

    def run(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        results = original(*args, **kwargs)
        if getattr(self._thread, "is_recording", False):
            return results
        session, names, given, *_ = inspect.signature(original).bind(*args, **kwargs).args
        with self._steps.step() as dump:
            self._thread.is_recording = True
            try:
                if dump is not None:
                    self._record(session, names, given, results, dump)
            except Exception as error:  # the program goes on
                dump.add_doubt(f"a run of ONNX Runtime was not recorded ({error!r:.300})", "please report this")
            finally:
                self._thread.is_recording = False
        return results

    def run_unseen(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._steps.step() as dump:
            if dump is not None:
                dump.add_doubt(f"the inputs of `{original.__name__}` cannot be read", "call the session's `run`")
        return original(*args, **kwargs)

    def _record(self, session: InferenceSession, names: Any, given: Any, results: Any, dump: DumpBuilder) -> None:
        if session not in self._runners:
            self._runners[session] = SessionRunner(proxy(session))
        wanted = [*session.get_inputs(), *session.get_overridable_initializers()]
        given = {name: _on_host(value) for name, value in given.items()}
        feeds = feeds_for([argument for argument in wanted if argument.name in given], given)
        names = names or [output.name for output in session.get_outputs()]
        self._runners[session].record(feeds, dump, dict(zip(names, map(_on_host, results))))


@contextmanager
def watching(steps: Any) -> Iterator[None]:
    watch = SessionWatch(steps)
    with ExitStack() as undo:
        for method in ("run", "run_with_ort_values"):
            undo.enter_context(patched(InferenceSession, method, watch.run))
        for method in ("run_with_iobinding", "run_async"):
            undo.enter_context(patched(InferenceSession, method, watch.run_unseen))
        yield


def _on_host(value: Any) -> Any:
    return value.numpy() if isinstance(value, OrtValue) else value
