"""The entry point for pytest. Every pytest run loads it, so it imports the rest only when a test uses the fixture."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from msprobe_core.golden_runs.names import unused_files

if TYPE_CHECKING:
    from msprobe_core.golden_runs.fixture import GoldenRuns

_FIXTURE: pytest.StashKey[GoldenRuns] = pytest.StashKey()
_EVENTS: pytest.StashKey[dict[str, list[str]]] = pytest.StashKey()
"""For the summary: the stored files, by what happened to them."""
_COLLECTED: pytest.StashKey[list[pytest.Item]] = pytest.StashKey()
"""All tests, also those that `-k` or `-m` deselect."""
_UNUSED = "used by no test (--msprobe-update deletes)"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("msprobe")
    group.addoption("--msprobe-update", action="store_true", help="store the golden runs, and delete unused ones")
    group.addoption(
        "--msprobe-output",
        metavar="DIR",
        help="where the reports of failed comparisons go; default: a temporary folder",
    )


def pytest_configure(config: pytest.Config) -> None:
    events: dict[str, list[str]] = defaultdict(list)
    config.stash[_EVENTS] = events
    config.stash[_COLLECTED] = []


@pytest.fixture
def msprobe_golden(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[GoldenRuns]:
    """`with msprobe_golden(model):` records its block, and compares that with the run that --msprobe-update stored."""
    from msprobe_core.golden_runs.fixture import GoldenRuns

    runs = request.node.stash[_FIXTURE] = GoldenRuns(request.node, tmp_path_factory, request.config.stash[_EVENTS])
    yield runs
    del request.node.stash[_FIXTURE]


def pytest_itemcollected(item: pytest.Item) -> None:
    if isinstance(item, pytest.Function):  # a doctest in `test_a.txt` says nothing about `test_a.py`
        item.config.stash[_COLLECTED].append(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    yield  # raises if the test has failed or was skipped
    if _FIXTURE in item.stash:
        # Another fixture may ask for ours on behalf of tests that do not need it.
        is_asked_for = "msprobe_golden" in inspect.signature(getattr(item, "function", item.runtest)).parameters
        item.stash[_FIXTURE].finish(is_asked_for)


def pytest_sessionfinish(session: pytest.Session, exitstatus: int) -> None:
    config = session.config
    events = config.stash[_EVENTS]
    is_part_of_a_module = any("::" in argument for argument in config.args) or config.getoption("lf", False)
    if not (is_part_of_a_module or session.testsfailed or exitstatus):
        events[_UNUSED] += map(str, unused_files(config.stash[_COLLECTED]))
    if hasattr(config, "workeroutput"):  # a worker of xdist
        config.workeroutput["msprobe"] = dict(events)
    elif config.getoption("msprobe_update") and not exitstatus and not config.getoption("collectonly"):
        for path in map(Path, events.pop(_UNUSED, [])):
            path.unlink(missing_ok=True)
            events["deleted"].append(str(path))
            with suppress(OSError):  # it holds other files
                path.parent.rmdir()


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    for event, paths in getattr(node, "workeroutput", {}).get("msprobe", {}).items():
        node.config.stash[_EVENTS][event] += paths


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    events = {(event, path) for event, paths in config.stash[_EVENTS].items() for path in paths}
    if events:
        terminalreporter.section("msprobe golden runs")
    for event, path in sorted(events):
        terminalreporter.write_line(f"{event}: {path.removeprefix(f'{config.invocation_params.dir}/')}")
