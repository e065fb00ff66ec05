"""Thousands of patches that are applied and undone together: MindSpore offers no hook on its API calls."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NamedTuple

from msprobe_core.record.backend import Args, Kwargs, Observer

Report = Callable[[Observer, Callable[..., Any], Args, Kwargs], Any]
"""Makes one call of the original function through the observer."""

_ABSENT = object()


class _Patch(NamedTuple):
    owner: Any
    name: str
    before: Any
    wrapper: Any


class PatchSet:
    """The wrappers are built once, since they go on at every step and come off whenever the compiler runs."""

    def __init__(self) -> None:
        self._observer: Observer | None = None
        self._patches: dict[tuple[int, str], tuple[_Patch, Report]] = {}

    def __len__(self) -> int:
        return len(self._patches)

    def add(self, owner: Any, name: str, report: Report) -> None:
        if (id(owner), name) not in self._patches:
            self._patches[id(owner), name] = (self._build(owner, name, report), report)

    @contextmanager
    def applied(self, observer: Observer) -> Iterator[None]:
        self._observer = observer
        try:
            self._apply()
            yield
        finally:
            self._observer = None
            self._revert()

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Put the originals back for a while. The compiler parses whatever function it finds."""
        observer, self._observer = self._observer, None
        if observer is not None:
            self._revert()
        try:
            yield
        finally:
            if observer is not None:
                self._observer = observer
                self._apply()

    def _apply(self) -> None:
        for key, (patch, report) in self._patches.items():
            current = patch.owner.__dict__.get(patch.name, _ABSENT)
            if current is not patch.before and current is not patch.wrapper:  # someone else has replaced it since
                patch = self._build(patch.owner, patch.name, report)
                self._patches[key] = (patch, report)
            setattr(patch.owner, patch.name, patch.wrapper)

    def _revert(self) -> None:
        for (owner, name, before, wrapper), _ in self._patches.values():
            if owner.__dict__.get(name) is not wrapper:  # covered by another's patch, under which it passes calls on
                continue
            # Another set's wrapper that this one covered as it came off must not return: the compiler would find it.
            while (below := _origin_of(before)) is not None and below[0]._observer is None:
                before = below[1]
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

    def _build(self, owner: Any, name: str, report: Report) -> _Patch:
        found = getattr(owner, name)
        is_property = isinstance(found, property)
        original = found.fget if is_property else found

        @functools.wraps(original, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            observer = self._observer
            return original(*args, **kwargs) if observer is None else report(observer, original, args, kwargs)

        before = vars(owner).get(name, _ABSENT)
        vars(wrapper)["msprobe_origin"] = self, before
        return _Patch(owner, name, before, property(wrapper) if is_property else wrapper)


def _origin_of(attribute: Any) -> tuple[PatchSet, Any] | None:
    """For a wrapper: its set, and what it replaced."""
    function = attribute.fget if isinstance(attribute, property) else attribute
    return vars(function).get("msprobe_origin") if isinstance(function, FunctionType) else None
