"""Every value of a session's run.

Asking a session for its inner values stops its fusions. So the graph that it really runs is saved first, and exposed
afterwards, which keeps every bit. The values that its fusions hide are then computed by the file's own nodes, from the
real values around them. That also shows what the optimiser has changed at each place.
"""

import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, ValueInfoProto, helper

from msprobe_core.numerics.dtypes import Array
from msprobe_onnx.graph import PIECE, FileGraph

Values = dict[str, Any]

_ROUNDING = 1e-5
_OTHER_VALUE = 0.01  # a value that is this far off, and far more than the outputs are, only has another's name
_DILUTION = 30.0


class Observed(NamedTuple):
    values: Values
    real: Collection[str]
    """The names of the values that the session itself computes."""
    rewritten: dict[str, tuple[str, float]]
    """By value: what computes it in place of the file's nodes, and how far that is from them on the same inputs."""


class ExposedSession:
    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self._session = session
        self.graph = FileGraph(session._model_path or session._model_bytes)
        self._folder = tempfile.TemporaryDirectory(prefix="msprobe-onnx-")
        self._fused_into: dict[str, str] = {}
        self._optimised = self._expose_optimised()
        self._real: list[str] | None = None
        self._plain: tuple[set[str], onnxruntime.InferenceSession] | None = None

    def observe(self, feeds: Values, outputs: Values) -> Observed:
        """`outputs` are what the session has given for these feeds."""
        real = _run(self._optimised, feeds) if self._optimised else {}
        if any(_error(real.get(name), array) for name, array in outputs.items() if is_numeric(array)):
            real = {}  # it is not the graph that the session runs
        real |= outputs
        if self._real is None:
            self._real = self._same_values(real, self.run_plain(feeds, {}), outputs)
        real = {name: real[name] for name in self._real if name in real}
        values = self.run_plain(feeds, real)
        rewritten = {}
        for name, array in real.items():
            if (error := _error(array, values.pop(name + PIECE))) > _ROUNDING:
                node = f", which runs {self._fused_into[name]} here," if name in self._fused_into else ""
                rewritten[name] = f"ONNX Runtime's graph optimiser{node}", error
        return Observed(values | outputs, real.keys(), rewritten)

    def run_plain(self, feeds: Values, given: Mapping[str, Array]) -> Values:
        """The file's nodes, reading the `given` values in place of those that they make under these names."""
        if self._plain is None or self._plain[0] != given.keys():
            self._plain = None
            model = ModelProto()
            model.CopyFrom(self.graph.model)
            for node in model.graph.node:
                node.output[:] = [name + PIECE if name in given else name for name in node.output]
            model.graph.input.extend(typed(name, array, None) for name, array in given.items())
            del model.graph.value_info[:]
            self._plain = set(given), self._expose(model, None, self.graph.folder)
        return {**feeds, **given, **_run(self._plain[1], {**feeds, **given})}

    def _same_values(self, real: Values, plain: Values, outputs: Values) -> list[str]:
        """The optimiser may give a name to another value, such as its transpose."""
        errors = {
            name: _error(array, plain[name])
            for name, array in real.items()
            if name in self.graph.makers and is_numeric(array) and _are_alike(array, plain[name])
        }
        limit = max(_OTHER_VALUE, _DILUTION * max((errors.get(name, 1.0) for name in outputs), default=0.0))
        return [name for name, error in errors.items() if error <= limit]

    def _expose_optimised(self) -> onnxruntime.InferenceSession | None:
        folder, options = Path(self._folder.name), self._options()
        options.optimized_model_filepath = str(folder / "model.onnx")
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        options.add_session_config_entry("session.disable_prepacking", "1")
        try:
            self._open(self._session._model_path or self._session._model_bytes, options)
            model = onnx.load(folder / "model.onnx", load_external_data=False)
            self._fused_into = {name: node.op_type for node in model.graph.node for name in node.output}
            return self._expose(model, {*self.graph.makers}, folder)
        except Exception:  # a provider that compiles the graph cannot save it; the real outputs are then all there is
            return None

    def _expose(self, model: ModelProto, wanted: set[str] | None, folder: Path | None) -> onnxruntime.InferenceSession:
        names = [name for node in model.graph.node for name in node.output if name]
        del model.graph.output[:]
        model.graph.output.extend(ValueInfoProto(name=name) for name in names if wanted is None or name in wanted)
        options = self._options()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
        if wanted is None:  # these need not keep the session's bits, and packing copies every weight
            options.add_session_config_entry("session.disable_prepacking", "1")
        if folder is not None:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        return self._open(model.SerializeToString(), options)

    def _options(self) -> onnxruntime.SessionOptions:
        """A copy of the session's, which writes to none of the user's files."""
        options = self._session._sess.session_options
        options.optimized_model_filepath, options.enable_profiling, options.log_severity_level = "", False, 4
        return options

    def _open(self, model: str | bytes, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
        settings = self._session.get_provider_options()
        providers = [(name, settings.get(name, {})) for name in self._session.get_providers()]
        return onnxruntime.InferenceSession(model, options, providers)


def is_numeric(value: Any) -> bool:
    """False for strings, sequences and maps."""
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OSU"


def typed(name: str, array: Array, shape: tuple[int, ...] | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def _run(session: onnxruntime.InferenceSession, feeds: Values) -> Values:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feeds)))


def _are_alike(array: Any, other: Array) -> bool:
    return is_numeric(array) and (array.shape, array.dtype) == (other.shape, other.dtype)


def _error(array: Any, other: Array) -> float:
    """Relative to the larger norm."""
    if not _are_alike(array, other):
        return 1.0
    if np.array_equal(array, other, equal_nan=True):
        return 0.0
    first, second = (np.nan_to_num(values.astype(np.float64), False, 1e30, 1e30, -1e30) for values in (array, other))
    return float(np.linalg.norm(first - second) / max(np.linalg.norm(first), np.linalg.norm(second)))
