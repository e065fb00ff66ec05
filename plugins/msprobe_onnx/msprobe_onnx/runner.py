"""Run a file or a session for `compare_models`."""

import tempfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from msprobe_core.errors import MsprobeError
from msprobe_core.experiment.runner import ModuleOutput, Runner
from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.building.builder import DumpBuilder
from msprobe_onnx.execution import ExposedSession, Observed, Values
from msprobe_onnx.feeds import feeds_for
from msprobe_onnx.recording import RecordedRun
from msprobe_onnx.vocabulary import FRAMEWORK


class SessionRunner(Runner):
    framework = FRAMEWORK

    def __init__(self, model: Any) -> None:
        """From a session. A path or a `ModelProto` runs on the CPU, with ONNX Runtime's default options."""
        self._session = model if isinstance(model, onnxruntime.InferenceSession) else _open(model)
        self.last: RecordedRun | None = None

    @cached_property
    def exposed(self) -> ExposedSession:
        return ExposedSession(self._session)

    def run(self, inputs: Any, replacements: Mapping[ModuleOutput, Array], dump: DumpBuilder) -> Values:
        feeds = feeds_for(self._session.get_inputs(), inputs)
        if not replacements:
            self.last = self.record(feeds, dump)
            values = self.last.observed.values
        else:
            calls = (self.last or self._first_run(feeds)).calls
            given = {calls[path][call].outputs[place]: array for (path, call, place), array in replacements.items()}
            values = self.exposed.run_plain(feeds, given)
            RecordedRun(self.exposed.graph, feeds, Observed(values, (), {}), self._described(dump))
        return {name: values[name] for name in self.exposed.graph.outputs}

    def record(self, feeds: Values, dump: DumpBuilder, outputs: Values | None = None) -> RecordedRun:
        """Give the session's `outputs` if it has run on these feeds already."""
        names = [output.name for output in self._session.get_outputs()]
        if outputs is None or len(outputs) < len(names):
            outputs = dict(zip(names, self._session.run(names, feeds)))
        return RecordedRun(self.exposed.graph, feeds, self.exposed.observe(feeds, outputs), self._described(dump))

    def _first_run(self, feeds: Values) -> RecordedRun:
        """Only a run shows which values a module's call gives."""
        with tempfile.TemporaryDirectory() as scratch, DumpBuilder(scratch, self.framework) as dump:
            return self.record(feeds, dump)

    def _described(self, dump: DumpBuilder) -> DumpBuilder:
        device = self._session.get_providers()[0].removesuffix("ExecutionProvider").lower()
        dump.environment.update(version=onnxruntime.__version__, device=device)
        dump.note_chosen_outputs()
        return dump


def _open(model: Any) -> onnxruntime.InferenceSession:
    model = getattr(model, "model_proto", model)  # what an exporter returns
    if isinstance(model, onnx.ModelProto):
        name, source = "the ModelProto", model.SerializeToString()
    else:
        name, source = model, str(Path(model).expanduser())
        if not Path(source).is_file():
            raise MsprobeError(f"{name} does not exist. Give the path of an ONNX file.")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    except Exception as error:  # its exceptions have no base class of their own
        raise MsprobeError(
            f"ONNX Runtime cannot load {name} ({str(error).strip()}). Check that the file is whole, and that any"
            " external data lies beside it. If it needs other options or providers, give your InferenceSession."
        ) from None
