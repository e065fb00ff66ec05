"""Watch a program's calls of random functions, for `random_save` and `ConfigChecker`."""

import os
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial, partialmethod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from msprobe_core.io.tables import format_rows
from msprobe_core.record.backend import HookManager, count_ranks
from msprobe_core.record.calls.stacks import Stacks
from msprobe_core.record.guard import WarnOnce
from msprobe_core.record.patching import patched
from msprobe_core.record.seeding import sampling_functions


class Draw(NamedTuple):
    library: str
    """`python`, `numpy`, or a name from `HookManager.random_functions`."""
    function: str
    stack: list[str]
    """Innermost first."""
    seed: str | None
    """The argument, if the function sets a seed."""


def watch_draws(hooks: HookManager, note: Callable[[Draw], None], seeds: bool = False) -> ExitStack:
    """Report each draw, and with `seeds` each seeding, until the result is closed."""
    patches, stacks = ExitStack(), Stacks(hooks.library_paths())

    def call(library: str, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        sets_seed = name.endswith("seed") or name == "default_rng"
        if (seeds or not sets_seed) and not hooks.is_tracing() and _is_random(name, args, kwargs):
            seed = str(next(iter((*args, *kwargs.values())), None)) if sets_seed else None
            note(Draw(library, name, stacks.capture(sys._getframe(1), None, None).frames, seed))
        return original(*args, **kwargs)

    # NumPy's Generator cannot be patched, so `default_rng` hands out a subclass.
    def method(generator: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return call("numpy", f"Generator.{name}", getattr(np.random.Generator, name), generator, *args, **kwargs)

    names = [name for name in dir(np.random.Generator) if name[0] != "_" and name not in ("bit_generator", "spawn")]
    watched = type("Generator", (np.random.Generator,), {name: partialmethod(method, name) for name in names})
    patches.enter_context(patched(np.random, "default_rng", lambda make, *a, **k: watched(make(*a, **k).bit_generator)))
    functions: list[tuple[str, Any, Iterable[str]]] = [
        ("python", random, [*sampling_functions(random, random.Random), "seed"]),
        ("numpy", np.random, [*sampling_functions(np.random, np.random.RandomState), "seed", "default_rng"]),
        *hooks.random_functions(),
    ]
    for library, owner, own in functions:
        for name in own:
            patches.enter_context(patched(owner, name, partial(call, library, name)))
    return patches


def _is_random(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Dropout draws nothing in evaluation, or at a rate of 0."""
    if "dropout" in name:
        given = dict(zip(("input", "p", "training"), args)) | kwargs
        return bool(given.get("p", 0.5) and given.get("training", "alpha" not in name))
    return "attention" not in name or bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))


class DrawLog:
    """Appends each draw to `random_{rank or process}_{time}.csv`."""

    def __init__(self, hooks: HookManager, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._hooks, self._folder, self._time = hooks, folder.absolute(), time.strftime("%Y%m%d%H%M%S")
        self._counts: Counter[str] = Counter()
        self._files: dict[int, Path] = {}
        """By process, since a data loader's workers are forked."""
        self._warn_once = WarnOnce()

    def add(self, draw: Draw) -> None:
        name = f"{draw.library}_random.{draw.function}"
        self._counts[name] += 1
        row = [f"{name}.{self._counts[name] - 1}", "".join(f"{frame} \n" for frame in draw.stack)]
        try:
            with self._file().open("a", encoding="utf-8", errors="replace", newline="") as file:
                header = "" if file.tell() else "\ufeffapi_name,stack\r\n"
                file.write(header + format_rows([row], "\r\n"))
        except OSError as error:
            self._warn_once("write", f"random_save cannot write to {self._folder} ({error}). Training goes on.")

    def _file(self) -> Path:
        """The file is renamed once the process has a rank."""
        pid = os.getpid()
        is_rank = next(iter(self._files), pid) == pid and count_ranks(self._hooks) > 1
        path = self._folder / f"random_{f'rank{self._hooks.rank()}' if is_rank else f'proc{pid}'}_{self._time}.csv"
        if self._files.setdefault(pid, path) != path:
            self._files[pid] = self._files[pid].rename(path)
        return path
