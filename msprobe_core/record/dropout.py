"""Dropout that was switched off still tells its rate, since no value would show a wrong one.

A backend's replacements call `dropout.note_removed`, through this module, and an observer patches that function.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from msprobe_core.record.backend import Observer
from msprobe_core.record.patching import patched

_removals: list[object] = []  # the replacements hold for the process, so this does too


def note_removed(rate: float) -> None:
    """A dropout would have run here at this rate. A compiler may trace this function, so it does nothing itself."""


@contextmanager
def removal() -> Iterator[None]:
    """Entered while a framework's dropouts are replaced."""
    _removals.append(token := object())
    try:
        yield
    finally:
        _removals.remove(token)


def is_removed() -> bool:
    return bool(_removals)


def reported_to(observer: Observer) -> AbstractContextManager[None]:
    def report(original: Callable[[float], None], rate: float) -> None:
        observer.dropout_removed(rate)
        original(rate)

    return patched(sys.modules[__name__], "note_removed", report)
