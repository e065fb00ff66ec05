"""The passes of an experiment: recorded ones, and ones that only measure against the golden pass."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from msprobe_core.dump.isolation import Boundary
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Dump
from msprobe_core.errors import MsprobeError
from msprobe_core.experiment.programs import Hidden, PassResults, Program
from msprobe_core.record.calls.module_tree import ModuleTree
from msprobe_core.record.collectors import LiveRecord
from msprobe_core.record.config import load_config
from msprobe_core.record.guard import Guard
from msprobe_core.record.isolation.golden import GoldenRun, Match
from msprobe_core.record.isolation.isolator import Isolator, Replace
from msprobe_core.record.isolation.matching import IsolationPlan
from msprobe_core.record.isolation.observers import AroundModules
from msprobe_core.record.session import Session
from msprobe_core.record.tasks import StatisticsTask


class Measured(NamedTuple):
    errors: dict[str, float]
    """By row."""
    results: PassResults


class RecordedPass(NamedTuple):
    dump: Dump
    results: PassResults


class BoundaryTensors(StatisticsTask):
    """Saves what isolation needs: no op's tensors, and no weights."""

    _is_wanted = False

    def saves(self, record: LiveRecord) -> bool:
        return self._is_wanted

    def wants(self, record: LiveRecord, row: str) -> bool:
        is_state = row.removeprefix(record.name).startswith((".parameters.", ".buffers"))
        return record.api is None and not is_state

    def tensor(self, record: LiveRecord, tensor: Any, row: str, produced: bool) -> Any:
        self._is_wanted = self.wants(record, row)
        return super().tensor(record, tensor, row, produced)


def tensors_of(rows: Collection[str]) -> type[StatisticsTask]:
    class ChosenTensors(BoundaryTensors):
        def wants(self, record: LiveRecord, row: str) -> bool:
            return row in rows

    return ChosenTensors


def record(
    program: Program,
    folder: Path,
    level: str,
    collector: type[StatisticsTask] = StatisticsTask,
    isolate: GoldenRun | None = None,
) -> RecordedPass:
    config = load_config(None, {"dump_path": folder, "level": level}, {"statistics": collector.Options})
    session = Session(config, program.model.hooks, collector)
    session.rank_id, session.golden = 0, lambda step, rank: isolate

    @contextmanager
    def recording() -> Iterator[Hidden]:
        try:
            session.start(0, {"": program.model.module}, None)
            if session.recording is None:
                raise MsprobeError(f"Cannot write to {folder}. Set TMPDIR to a folder with room.")
            yield session.recording.guarded
        finally:
            session.close()

    results = program.execute(recording)
    return RecordedPass(read_dump(find_dumps(folder)[0].path), results)


def measure(
    program: Program,
    golden: GoldenRun,
    matches: dict[str, Match],
    replace: Replace,
    precision: str | None = None,
    weights: Collection[str] = (),
) -> Measured:
    """Run with `replace` at each of these rows. `precision` and `weights` are as for `Program.execute`."""
    hooks, failures = program.model.hooks, list[Exception]()
    guard = Guard(hooks, failures.append, active=True)
    isolator = Isolator(hooks, golden, IsolationPlan(matches), guard.run, replace, loss_scale=1.0)
    tree = ModuleTree(hooks)
    tree.add(program.model.module)

    @contextmanager
    def isolating() -> Iterator[Hidden]:
        try:
            with hooks.observe(AroundModules(tree, isolator.call), apis=False):
                yield guard.run
        finally:
            isolator.stop_watching()

    results = program.execute(isolating, precision, weights)
    if failures:
        raise failures[0]
    return Measured({boundary.row: boundary.error for boundary in isolator.isolation().boundaries}, results)


def target_matches(boundaries: list[Boundary]) -> dict[str, Match]:
    return {boundary.row: Match(boundary.golden_record, boundary.golden_row, boundary.axes) for boundary in boundaries}


def golden_matches(boundaries: list[Boundary]) -> dict[str, Match]:
    """The same boundaries in the golden model, so that the code between two of them does the same work."""
    return {boundary.golden_row: Match(boundary.golden_record, boundary.golden_row) for boundary in boundaries}
