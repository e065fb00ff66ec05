"""What every backend has to do. Derive a class whose name begins with `Test`, and run it with pytest."""

import gc
import weakref
from base64 import b64decode
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from msprobe_core.dump.isolation import read_isolation
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Dump, Leaf
from msprobe_core.errors import MsprobeError
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.row_sketch import RESOLUTION, RowSketch
from msprobe_core.record.debugger import Debugger
from msprobe_core.testing.subject import GAIN, INPUT, SECOND, Subject, expected_values

Open = Callable[..., Debugger]

_SAMPLE = (np.arange(1001) * 37 % 101 - 40).reshape(7, 11, 13)
# Of _SAMPLE, in any dtype, framework and environment: dumps from anywhere have to compare.
_STATISTICS = (_SAMPLE.max(), _SAMPLE.min(), _SAMPLE.mean(), np.linalg.norm(_SAMPLE))
_FINGERPRINT = "P4BSkT3FVqpAHjz7vpgz3T85RG2/AaJ2vhL0SD+CbAA/DS5Xv1Fo5r6614C9QSPMv2umzz6o/1O/jKf8vzURjw=="


class BackendConformance(Subject):
    """A subclass sets `framework` and `module_class`, and defines `tensor`, `parameter` and `differentiate`."""

    @pytest.fixture
    def debugger(self, tmp_path: Path) -> Iterator[Open]:
        """Opens a debugger that writes into the test's folder, at level mix unless told otherwise."""
        kind = type("PrecisionDebugger", (Debugger,), {"framework": self.framework})
        opened: list[Debugger] = []

        def open_debugger(**options: Any) -> Debugger:
            opened.append(kind(**{"dump_path": tmp_path, "level": "mix", **options}))
            return opened[-1]

        yield open_debugger
        for debugger in opened:
            debugger.close()

    @pytest.fixture
    def dump(self, debugger: Open, tmp_path: Path) -> Dump:
        """One training step of the model, with its tensors."""
        model = self.model()
        with debugger(task="tensor", model=model):
            self.train(model)
        return _read(tmp_path)

    def test_only_the_chosen_steps_are_recorded_and_each_counts_from_zero(self, debugger: Open, tmp_path: Path) -> None:
        model, recorder = self.model(), debugger(step=[1, 2])
        for _ in range(4):
            recorder.start(model)
            self.train(model)
            recorder.stop()
            recorder.step()
        places = find_dumps(tmp_path)
        assert [(place.step, place.rank) for place in places] == [(1, 0), (2, 0)]
        first, second = (read_dump(place.path) for place in places)
        assert first.framework == self.framework
        assert {"version", "device"} <= first.environment.keys()
        assert [call.name for call in first.calls] == [call.name for call in second.calls]

    def test_nothing_is_recorded_between_stop_and_start(self, debugger: Open, tmp_path: Path) -> None:
        model, recorder = self.model(), debugger(level="L0")
        for recorded in (True, False, True):
            if recorded:
                recorder.start(model)
            model(self.tensor(INPUT))
            recorder.stop()
        recorder.step()
        assert [call.number for call in _read(tmp_path).calls if call.module == "first"] == [0, 1]

    @pytest.mark.parametrize(("level", "kinds"), [("L0", {"module", "parameters_grad"}), ("L1", {"api"})])
    def test_a_level_records_its_kind(self, debugger: Open, tmp_path: Path, level: str, kinds: set[str]) -> None:
        model = self.model()
        with debugger(level=level, model=model):
            self.train(model)
        assert {call.kind for call in _read(tmp_path).calls if not call.is_frame} == kinds

    def test_modules_are_named_by_path_and_hold_their_calls_and_settings(self, dump: Dump) -> None:
        layers = [call for call in dump.calls if call.op == "Layer" and not call.is_backward]
        assert [call.name.partition(".")[2] for call in layers] == [
            "first.Layer.forward.0",
            "second.Layer.forward.0",
            "second.Layer.forward.1",
        ]
        for layer in layers:
            assert layer.settings["gain"] == GAIN
            assert [(call.kind, call.module) for call in layer.children] == [("api", layer.module)] * 2
            assert all(len(call.backward) == 1 for call in (layer, *layer.children))

    def test_every_tensor_in_the_model_has_a_recorded_origin(self, dump: Dump) -> None:
        inside = [call for call in dump.calls if call.kind == "api" and call.parent and not call.is_backward]
        assert len(inside) == 9
        for call in inside:
            for leaf in call.tensors("input", "kwargs"):
                assert not leaf.origin.startswith(call.name), f"nothing made {leaf.row}"

    def test_values_and_each_calls_own_share_of_the_gradients_are_right(self, dump: Dump) -> None:
        leaves = {leaf.row.partition(".")[2]: leaf for call in dump.calls for leaf in call.leaves}
        for row, expected in expected_values().items():
            assert row in leaves
            np.testing.assert_allclose(dump.load(leaves[row]), expected, rtol=1e-4, atol=1e-5, err_msg=row)

    @pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int32", "int64", "int8"])
    def test_statistics_and_fingerprints_are_those_of_the_format(
        self, debugger: Open, tmp_path: Path, dtype: str
    ) -> None:
        leaf = self._recorded(debugger, tmp_path, _SAMPLE.astype(dtype), task="tensor")
        assert (leaf.dtype, list(leaf.shape)) == (dtype, [7, 11, 13])
        assert leaf.statistics == pytest.approx(_STATISTICS, rel=1e-12)
        assert leaf.fingerprint == b64decode(_FINGERPRINT)

    @pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
    def test_a_modules_input_has_its_row_sketch(self, debugger: Open, tmp_path: Path, dtype: str) -> None:
        leaf = self._recorded(debugger, tmp_path, _SAMPLE.astype(dtype))
        sketch, expected = _read(tmp_path).sketch(leaf), RowSketch.of(_SAMPLE)
        assert sketch is not None and sketch.shape == (7, 11)
        assert sketch.distance(expected) <= RESOLUTION * expected.norm

    @pytest.mark.parametrize("array", [_SAMPLE, _SAMPLE > 0, np.array([0.1, np.inf], np.float32)])
    def test_small_tensors_are_kept_whole(self, debugger: Open, tmp_path: Path, array: Array) -> None:
        leaf = self._recorded(debugger, tmp_path, array, task="tensor")
        assert leaf.tensor.values is not None
        values = _read(tmp_path).values(leaf)
        assert values is not None and values.dtype == array.dtype and np.array_equal(values, array)

    def test_a_masks_fills_are_described_apart(self, debugger: Open, tmp_path: Path) -> None:
        masked = self._recorded(debugger, tmp_path, np.array([-1e9, 3, -np.inf, 4], np.float32)).tensor.masked
        assert masked is not None and (masked.fills, masked.min, masked.mean, masked.norm) == (2, 3, 3.5, 5)

    def test_nan_and_infinity_are_counted(self, debugger: Open, tmp_path: Path) -> None:
        leaf = self._recorded(debugger, tmp_path, np.array([np.nan, 3, -np.inf, 4], np.float32))
        assert leaf.nonfinite == {"nan", "neginf"}
        assert leaf.statistics == (4, 3, 3.5, 5)

    @pytest.mark.parametrize("array", [np.zeros((0, 3), np.float32), np.array(2, np.float32), np.array([True, False])])
    def test_empty_scalar_and_boolean_tensors(self, debugger: Open, tmp_path: Path, array: Array) -> None:
        leaf = self._recorded(debugger, tmp_path, array)
        assert (leaf.dtype, tuple(leaf.shape)) == (array.dtype.name, array.shape)
        assert leaf.norm == np.linalg.norm(array.reshape(-1))
        assert [value is None for value in leaf.statistics] == [not array.size] * 4

    def test_results_keep_their_bits(self, debugger: Open) -> None:
        plain, model = self.train(self.model()), self.model()
        with debugger(task="tensor", model=model) as recorder:
            recorded = self.train(model)
        for before, after in zip(plain, recorded, strict=True):
            ours, theirs = (np.asarray(recorder.hooks.tensors.to_numpy(tensor)) for tensor in (before, after))
            assert ours.any()
            assert ours.tobytes() == theirs.tobytes()

    def test_an_exception_reaches_the_program_and_recording_goes_on(self, debugger: Open, tmp_path: Path) -> None:
        failing, model = self.module("Failing", lambda module, x: 1 // 0), self.model()
        with debugger(model=[failing, model]):
            with pytest.raises(ZeroDivisionError):
                failing(self.tensor(INPUT))
            model(self.tensor(INPUT))
        (first,) = [call for call in _read(tmp_path).calls if call.kind == "module" and call.module == "1.first"]
        assert [call.op for call in first.ancestors()] == ["Model"]

    def test_no_tensor_is_kept_alive(self, debugger: Open) -> None:
        model = self.model()
        with debugger(model=model):
            output = weakref.ref(model.first(self.tensor(INPUT)))
            gc.collect()
            assert output() is None

    def test_nothing_is_left_behind(self, debugger: Open) -> None:
        model = self.model()
        self.train(model)
        classes = (*self.module_class.__mro__, *type(self.tensor(INPUT)).__mro__)

        def state() -> list[Any]:
            return [*(dict(vars(kind)) for kind in classes), *(set(vars(item)) for item in (model, model.first))]

        before = state()
        recorder = debugger(model=model)
        assert state() == before, "creating a debugger changed the framework"
        with recorder:
            self.train(model)
        assert state() == before

    def test_an_isolated_module_gets_the_golden_values_and_gradients(self, debugger: Open, tmp_path: Path) -> None:
        """A backend without `experiments` has only to say so."""
        golden, target, folder = self.model(), self.model(), tmp_path / "golden"
        with debugger(task="tensor", model=golden, dump_path=folder) as recorder:
            expected = self.train(golden)
        if recorder.hooks.experiments is None:
            with pytest.raises(MsprobeError, match="cannot substitute values"):
                debugger(isolate=folder, dump_path=tmp_path / "target")
            return
        target.second.gain = 2 * GAIN
        with debugger(model=target, isolate=folder, dump_path=tmp_path / "target"):
            results = self.train(target)
        isolation = read_isolation(_read(tmp_path / "target").folder)
        assert isolation is not None and len({boundary.kind for boundary in isolation.boundaries}) == 5
        for boundary in isolation.boundaries:
            error = 0.5 if ".second." in boundary.maker else 0.0
            assert boundary.error == pytest.approx(error, abs=1e-6), boundary.row
        for ours, theirs, factor in zip(results, expected, (1, 1, 2)):
            values, golden_values = (np.asarray(recorder.hooks.tensors.to_numpy(tensor)) for tensor in (ours, theirs))
            np.testing.assert_allclose(values, factor * golden_values, rtol=1e-5)

    def test_weights_are_written_and_differentiated(self, debugger: Open) -> None:
        hooks, model = debugger().hooks, self.model()
        if (experiments := hooks.experiments) is None:
            return
        weight, x = model.first.weight, experiments.tensor(INPUT)
        experiments.write(weight, SECOND.T.astype(np.float64))
        gradients = experiments.differentiate(lambda x: model.first(x).sum(), [x], [weight])
        values, of_input, of_weight = (np.asarray(hooks.tensors.to_numpy(tensor)) for tensor in (weight, *gradients))
        assert model.first.weight is weight and values.dtype == np.float32 and np.array_equal(values, SECOND.T)
        np.testing.assert_allclose(of_input, np.ones((3, 4)) @ SECOND * GAIN, rtol=1e-5)
        np.testing.assert_allclose(of_weight, INPUT.T @ np.ones((3, 4)) * GAIN, rtol=1e-5)

    def _recorded(self, debugger: Open, folder: Path, array: Array, task: str = "statistics") -> Leaf:
        """Only the task `tensor` keeps the values and the fingerprint of integers that may be token ids."""
        module = self.module("Identity", lambda module, x: x)
        with debugger(level="L0", model=module, task=task):
            module(self.tensor(array))
        return _read(folder).listed[0].tensors("input")[0]


def _read(folder: Path) -> Dump:
    (place,) = find_dumps(folder)
    dump = read_dump(place.path)
    assert dump.problems == []
    return dump
