"""The debugger's configuration: mindstudio-probe's config.json, or the same keys in YAML."""

from __future__ import annotations

import builtins
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from msprobe_core.errors import MsprobeError, did_you_mean
from msprobe_core.io.documents import read_document
from msprobe_core.io.settings import by_lower_case, choose, parse_settings

log = logging.getLogger("msprobe")

# mindstudio-probe's bundled config.json has a section for each of its tasks, whichever one is run.
_FOREIGN_SECTIONS = ("run_ut", "acc_check", "grad_probe", "free_benchmark", "diff_check", "nan_check", "exception_dump")
_SPAN = re.compile(r"(\d+)(?:\s*-\s*(\d+))?")


@dataclass(frozen=True)
class Selection:
    """A choice of steps or ranks. An empty choice means all."""

    spans: tuple[range, ...] = ()

    @classmethod
    def parse(cls, items: list[Any], what: str) -> Selection:
        spans = []
        for item in (part for text in items for part in str(text).split(",")):
            match = _SPAN.fullmatch(item.strip())
            if not match or int(match[1]) > int(match[2] or match[1]):
                raise MsprobeError(f'{what} cannot hold {item!r}. Give whole numbers or ranges, such as [0, "2-5"].')
            spans.append(range(int(match[1]), int(match[2] or match[1]) + 1))
        return cls(tuple(spans))

    def __contains__(self, number: int) -> bool:
        return not self.spans or any(number in span for span in self.spans)

    def first_shared(self, other: Selection, after: int) -> int | None:
        """The lowest number above `after` that both choose."""
        starts = {after + 1, *(span[0] for span in (*self.spans, *other.spans) if span[0] > after)}
        return min((number for number in starts if number in self and number in other), default=None)

    def __str__(self) -> str:
        return ", ".join(str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in self.spans)


class TaskOptions(msgspec.Struct, kw_only=True):
    """The options of every task. A collector with more derives from this."""

    scope: builtins.list[str] = []
    list: builtins.list[str] = []
    data_mode: builtins.list[Literal["all", "forward", "backward", "input", "output"]] = []

    def __post_init__(self) -> None:
        if len(self.scope) not in (0, 2):
            raise ValueError("`scope` takes exactly two record names, the first and the last. For one name use `list`")

    def wants(self, side: str, opposite: str) -> bool:
        """Whether `data_mode` keeps `side`. An axis that it does not mention is kept whole."""
        return "all" in self.data_mode or side in self.data_mode or opposite not in self.data_mode


class Load(msgspec.Struct, kw_only=True):
    """Which module calls are given the inputs that a dump holds."""

    path: str
    modules: list[str]
    step: list[Any] = []
    rank: list[Any] = []
    dump_after_load: bool = False

    def __post_init__(self) -> None:
        if not self.modules or len(set(self.modules)) < len(self.modules):
            raise ValueError('`modules` must list distinct calls, such as ["Module.fc.Linear.forward.0"]')
        self.selects(0, 0)

    def selects(self, step: int, rank: int) -> bool:
        steps, ranks = Selection.parse(self.step, "step"), Selection.parse(self.rank, "rank")
        return step in steps and rank in ranks


class _General(msgspec.Struct, kw_only=True):
    dump_path: str = "./dump_path"
    level: Literal["L0", "L1", "mix", "L2", "debug"] = "L1"
    rank: list[Any] = []
    step: list[Any] = []
    async_dump: bool = False
    enable_dataloader: bool = False
    precision: Literal["low", "high"] = "low"
    extra_info: bool = True
    sketches: bool = True
    dump_enable: bool | None = None
    risk_level: Literal["ALL", "FOCUS", "CORE"] = "ALL"
    custom_op_namespaces: list[str] = []
    load: Load | None = None
    isolate: str = ""


@dataclass(frozen=True)
class Config:
    task: str
    options: TaskOptions
    dump_path: Path
    level: str
    ranks: Selection
    steps: Selection
    enable_dataloader: bool
    extra_info: bool
    dump_enable: bool | None
    """Where it is given, the file is read again whenever it changes."""
    risk_level: str
    sketches: bool = True
    isolate: Path | None = None
    """The golden dump whose values each module is given."""
    load: Load | None = None

    @property
    def only_loads(self) -> bool:
        return self.load is not None and not self.load.dump_after_load


def load_config(
    path: str | os.PathLike[str] | None, overrides: Mapping[str, Any], tasks: Mapping[str, type[TaskOptions]]
) -> Config:
    """Read a configuration. `overrides` that are not None win over the file; `tasks` gives each task's options."""
    where = "PrecisionDebugger" if path is None else str(path)
    written = {} if path is None else read_document(Path(path))
    if not isinstance(written, dict):
        raise MsprobeError(f'{where} must hold keys with values, such as {{"task": "statistics"}}.')
    written = {key: value for key, value in by_lower_case(written, where).items() if value is not None}
    written.update({key: value for key, value in overrides.items() if value is not None})
    written = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in written.items()}
    if written.get("load") == {}:
        del written["load"]
    if written.get("isolate"):
        written.setdefault("level", "mix")

    task = choose(written.pop("task", "statistics"), tasks, f"{where}: task")
    sections = {name: written.pop(name) for name in {*tasks, *_FOREIGN_SECTIONS} if name in written}
    options = parse_settings(sections.get(task, {}), tasks[task], f"{where}, under {task!r}")
    for key in written.keys() - _General.__struct_fields__:
        misplaced = f" It belongs under {task!r}." if key in options.__struct_fields__ else ""
        hint = misplaced or did_you_mean(key, ["task", *_General.__struct_fields__, *tasks])
        raise MsprobeError(f"{where}: unknown key {key!r}.{hint or ' See docs/configuration.md for the keys.'}")
    general = parse_settings(written, _General, where)
    dump_path = Path(general.dump_path or "./dump_path").expanduser().absolute()
    _check_source(general, dump_path, where)
    if task == "structure" and general.level not in ("L0", "mix"):
        log.warning("msprobe: the task `structure` needs modules, so it records at level mix.")
        general.level = "mix"
    return Config(
        task=task,
        options=options,
        dump_path=dump_path,
        level=general.level,
        ranks=Selection.parse(general.rank, f"{where}: rank"),
        steps=Selection.parse(general.step, f"{where}: step"),
        enable_dataloader=general.enable_dataloader,
        extra_info=general.extra_info,
        dump_enable=general.dump_enable,
        risk_level=general.risk_level,
        sketches=general.sketches,
        isolate=Path(general.isolate).expanduser().absolute() if general.isolate else None,
        load=general.load,
    )


def _check_source(general: _General, dump_path: Path, where: str) -> None:
    """Of the dump that `isolate` or `load` reads."""
    if general.isolate and general.load:
        raise MsprobeError(f"{where}: `isolate` replaces the inputs of all modules, so remove `load`.")
    if general.isolate and general.level not in ("L0", "mix"):
        raise MsprobeError(f"{where}: `isolate` works on modules, so the level must be L0 or mix, not {general.level}.")
    source = general.load.path if general.load and general.load.dump_after_load else general.isolate
    if source and Path(source).expanduser().resolve().is_relative_to(dump_path.resolve()):
        raise MsprobeError(f"{where}: {source} is both read and recorded into. Give this run another dump path.")
