"""What every backend that builds its dumps has to do. Derive a class whose name begins with `Test`."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest

from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Call, Dump
from msprobe_core.experiment.comparison import compare_models
from msprobe_core.experiment.models import Frameworks
from msprobe_core.experiment.runner import ModuleOutput, Runner
from msprobe_core.numerics.dtypes import Array
from msprobe_core.plugins import Plugins
from msprobe_core.record.automatic.program import AutomaticRun
from msprobe_core.record.automatic.settings import RunSettings
from msprobe_core.record.building.builder import DumpBuilder
from msprobe_core.record.config import load_config
from msprobe_core.record.tasks import StatisticsTask
from msprobe_core.testing.subject import FIRST, INPUT, SECOND

_HIDDEN = INPUT @ FIRST.T
_ACTIVE = np.tanh(_HIDDEN)
_OUTPUT = _ACTIVE @ SECOND.T


class RunnerConformance(ABC):
    framework: ClassVar[str]
    """The name that the backend's plugin gives."""

    @abstractmethod
    def model(self, first: Array, second: Array) -> Any:
        """As a user has it: the modules `first`, `act` and `second` give `tanh(x @ first.T) @ second.T`."""

    def call(self, model: Any, x: Array) -> Any:
        """Run the model once, as a program does."""
        return model(x)

    @pytest.fixture
    def runner(self) -> Runner:
        runner = Frameworks().runner(self.model(FIRST, SECOND))
        assert runner is not None and runner.framework == self.framework
        return runner

    def test_other_objects_are_declined(self) -> None:
        for other in (object(), None, INPUT, "no such model"):
            assert Frameworks().runner(other) is None

    def test_modules_have_their_paths_values_and_weights(self, runner: Runner, tmp_path: Path) -> None:
        with DumpBuilder(tmp_path, task="tensor") as builder:
            _assert_close(runner.run((INPUT,), {}, builder), _OUTPUT)
        dump = _read(tmp_path)
        expected = {"first": (INPUT, FIRST, _HIDDEN), "second": (_ACTIVE, SECOND, _OUTPUT), "": (INPUT, _OUTPUT)}
        for path, arrays in expected.items():
            leaves = _module(dump, path).tensors("input", "parameters", "output")
            for leaf, array in zip(leaves, arrays, strict=True):
                _assert_close(dump.load(leaf), array)

    def test_each_module_lies_in_the_model_and_reads_the_one_before(self, runner: Runner, tmp_path: Path) -> None:
        with DumpBuilder(tmp_path) as builder:
            runner.run((INPUT,), {}, builder)
        dump = _read(tmp_path)
        first, act, second, root = (_module(dump, path) for path in ("first", "act", "second", ""))
        assert first.parent is act.parent is second.parent is root
        for maker, reader in ((first, act), (act, second)):
            assert reader.tensors("input")[0].origin == maker.tensors("output")[0].origin

    def test_a_replacement_reaches_what_follows_for_one_run(self, runner: Runner, tmp_path: Path) -> None:
        if not runner.can_replace:
            pytest.skip("the runner takes no replacements")
        with DumpBuilder(tmp_path) as builder:
            replaced = runner.run((INPUT,), {ModuleOutput("first", 0, 0): INPUT}, builder)
            _assert_close(replaced, np.tanh(INPUT) @ SECOND.T)
            _assert_close(runner.run((INPUT,), {}, builder), _OUTPUT)

    def test_gradients_are_right(self, runner: Runner, tmp_path: Path) -> None:
        if not runner.has_gradients:
            pytest.skip("the runner has no gradients")
        with DumpBuilder(tmp_path, task="tensor") as builder:
            runner.run((INPUT,), {}, builder)
            runner.differentiate([INPUT], builder)
        dump, of_hidden = _read(tmp_path), INPUT @ SECOND * (1 - _ACTIVE**2)
        _assert_close(dump.load(_module(dump, "first").backward[0].tensors("input")[0]), of_hidden)
        weights = {call.module: call.leaves[0] for call in dump.calls if call.kind == "parameters_grad"}
        _assert_close(dump.load(weights["first"]), of_hidden.T @ INPUT)
        _assert_close(dump.load(weights["second"]), INPUT.T @ _ACTIVE)

    def test_compare_models_clears_a_copy_and_names_a_wrong_weight(self) -> None:
        golden = self.model(FIRST, SECOND)
        assert compare_models(self.model(FIRST, SECOND), golden, INPUT).verdict == "identical"
        result = compare_models(self.model(FIRST, SECOND.T.copy()), golden, INPUT)
        assert [cause.module for cause in result.causes] == ["second"]

    def test_each_run_of_a_program_is_a_step_and_keeps_its_bits(self, tmp_path: Path) -> None:
        plugins = Plugins()
        if plugins.backends()[self.framework].watch is None:
            pytest.skip("the backend does not watch programs")
        plain = np.asarray(self.call(self.model(FIRST, SECOND), INPUT))
        options = {"dump_path": tmp_path / "dump", "level": "mix", "step": [1, 2]}
        config = load_config(None, options, {"statistics": StatisticsTask.Options})
        with AutomaticRun(RunSettings([self.framework], options, config, tmp_path), plugins):
            model = self.model(FIRST, SECOND)
            for _ in range(4):
                assert np.asarray(self.call(model, INPUT)).tobytes() == plain.tobytes()
        self.call(model, INPUT)
        dumps = [read_dump(place.path) for place in find_dumps(tmp_path / "dump")]
        assert [(dump.header.step, dump.framework, dump.problems) for dump in dumps] == [
            (step, self.framework, []) for step in (1, 2)
        ]
        assert all(_module(dump, "second").number == 0 for dump in dumps)


def _assert_close(values: Any, expected: Array) -> None:
    """A runtime may return its only output in a list, or by its name."""
    if isinstance(values, dict):
        values = [*values.values()]
    np.testing.assert_allclose(np.reshape(values, expected.shape), expected, rtol=1e-4, atol=1e-5)


def _module(dump: Dump, path: str) -> Call:
    (call,) = [call for call in dump.calls if call.kind == "module" and call.module == path and not call.is_backward]
    return call


def _read(folder: Path) -> Dump:
    dump = read_dump(find_dumps(folder)[0].path)
    assert dump.problems == []
    return dump
