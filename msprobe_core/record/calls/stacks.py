"""Where each call was made. A stack is formatted once, however often it recurs."""

import itertools
import linecache
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from threading import get_ident
from types import CodeType, FrameType

from msprobe_core.dump.entries import encodable
from msprobe_core.dump.stacks import spell_frame
from msprobe_core.io.portable_paths import portable_path
from msprobe_core.io.quoted_code import conceal_code

# An optimizer's step is reported through context managers, and a deprecated collective is called by its decorator.
_HIDDEN_MODULES = ("msprobe_core.", "contextlib", "typing_extensions", "warnings")


@dataclass(slots=True)
class Stack:
    number: int
    frames: list[str]
    """Innermost first, in the form of stack.json."""
    source: str
    """`file:line` of the innermost frame outside the framework."""
    is_direct: bool
    """Whether all frames up to the call around it are the framework's."""
    code: list[CodeType]
    """Held so that no other code object takes an id in this stack's key."""


class Stacks:
    def __init__(self, library_paths: tuple[str, ...], project: Path | None = None, caller: str | None = None) -> None:
        """Paths are relative to `project`. A stack ends before the first module whose name begins with `caller`."""
        self._caller = caller
        self._libraries = tuple(str(Path(path) / "_")[:-1] for path in library_paths)
        self._portable_path = cache(partial(portable_path, project=project))
        self._numbers = itertools.count()
        self._known: dict[tuple[int, tuple[int, ...]], Stack] = {}
        self.waiting: dict[int, Stack] = {}
        """By the id of a thread that works for another: the stack of that other, with which its own goes on."""

    def capture(self, frame: FrameType, outer: Stack | None, outer_frame: FrameType | None) -> Stack:
        """The stack from `frame` outwards. `outer` is the known stack from `outer_frame` outwards."""
        places: list[int] = []
        current: FrameType | None = frame
        while current is not outer_frame and current is not None:
            places += id(current.f_code), current.f_lasti
            current = current.f_back
        if current is None:
            outer, outer_frame = self.waiting.get(get_ident()), None
        key = -1 if outer is None else outer.number, tuple(places)
        return self._known.get(key) or self._known.setdefault(key, self._format(frame, outer, outer_frame))

    def _format(self, frame: FrameType | None, outer: Stack | None, outer_frame: FrameType | None) -> Stack:
        frames, source, code = [], "", []
        while frame is not None and frame is not outer_frame:
            code.append(frame.f_code)
            file, line = frame.f_code.co_filename, frame.f_lineno or 0
            module = str(frame.f_globals.get("__name__"))
            if self._caller is not None and module.startswith(self._caller):
                break
            is_backend = module.startswith("msprobe_") and file.startswith(self._libraries)
            if not (is_backend or module.startswith(_HIDDEN_MODULES)):
                path, text = self._portable_path(file), _quoted(linecache.getline(file, line))
                frames.append(encodable(spell_frame(path, line, frame.f_code.co_name, text)))
                if not source and not file.startswith(self._libraries):
                    source = encodable(f"{path}:{line}")
            frame = frame.f_back
        is_direct = outer is not None and not source
        if outer is not None:
            frames, source = frames + outer.frames, source or outer.source
        return Stack(next(self._numbers), frames, source, is_direct, code)


@lru_cache(maxsize=4096)
def _quoted(line: str) -> str:
    return conceal_code(line.strip())
