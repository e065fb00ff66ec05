"""Replace an attribute for a while, where a framework offers no hook."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def patched(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Route calls of `owner.name` through `around(original, *args, **kwargs)`.

    Patches may end in any order, and a reference taken meanwhile keeps working: an ended patch only passes calls on.
    """
    before = vars(owner).get(name, _ABSENT)
    kind = type(before) if isinstance(before, classmethod | staticmethod) else None
    original = before.__func__ if kind else getattr(owner, name)
    live = True

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if live else original(*args, **kwargs)

    installed: Any = kind(wrapper) if kind else wrapper
    setattr(owner, name, installed)
    try:
        yield
    finally:
        live = False
        installed.msprobe_covers = before
        top = current = vars(owner).get(name)
        while "msprobe_covers" in getattr(current, "__dict__", ()):
            current = current.msprobe_covers  # type: ignore[union-attr]
        if current is _ABSENT:
            delattr(owner, name)
        elif current is not top:
            setattr(owner, name, current)
