"""A runner's model in the guise of live modules, so that its weights are paired as any model's are.

Each pass runs the model with the weights of those modules, and then repeats its calls to the observer.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import xxhash

from msprobe_core.errors import MsprobeError
from msprobe_core.experiment.inputs import Inputs
from msprobe_core.experiment.models import LiveModel
from msprobe_core.experiment.programs import Observing
from msprobe_core.experiment.runner import Runner, naming_failures
from msprobe_core.experiment.weights.dataflow import Run
from msprobe_core.numerics.dtypes import Array
from msprobe_core.ops.traits import traits_of
from msprobe_core.record.backend import Api, Observer
from msprobe_core.record.building.arrays import ArrayHooks, ConvertsToArray
from msprobe_core.record.building.builder import DumpBuilder
from msprobe_core.record.building.records import AddedCall
from msprobe_core.record.collectors import LiveRecord
from msprobe_core.record.experiments import Experiments, OnGradient


class ReplayedCall(NamedTuple):
    path: str
    op: str
    inputs: list[Any]
    outputs: list[Any]
    buffers: list[str]
    inside: "list[ReplayedCall] | None"
    """None for an op, whose inputs include its weights."""


class CallCollector:
    """Stands in for a `DumpBuilder`, and keeps the calls with their arrays."""

    is_recording = True

    def __init__(self, wants_ops: bool) -> None:
        self.wants_ops = wants_ops
        self.environment: dict[str, Any] = {}
        self.outermost: list[ReplayedCall] = []
        self.modules: list[ReplayedCall] = []

    def add_call(self, path: str, op: str, inputs: Any, outputs: Any, *_: Any, **options: Any) -> AddedCall:
        inside = [call for call in self.outermost if _lies_in(call, path)]
        self.outermost = [call for call in self.outermost if not _lies_in(call, path)]
        call = ReplayedCall(path, op, _arrays(inputs), _arrays(outputs), [*options.get("buffers", ())], inside)
        self.outermost.append(call)
        self.modules.append(call)
        return AddedCall(LiveRecord("", {}), path)

    def add_op(
        self, path: str | None, op: str, inputs: Any, outputs: Any, parameters: Any = (), *_: Any, **__: Any
    ) -> AddedCall:
        if self.wants_ops:
            given = _arrays(inputs) + _arrays(parameters)
            self.outermost.append(ReplayedCall(path or "", op, given, _arrays(outputs), [], None))
        return AddedCall(LiveRecord("", {}), path)

    def __getattr__(self, name: str) -> Callable[..., None]:
        """What else a builder is told has no bearing on the weights."""
        return lambda *args, **options: None


class ReplayedModule:
    def __init__(self) -> None:
        self.children: dict[str, ReplayedModule] = {}
        self.parameters: dict[str, Array] = {}
        self.buffers: dict[str, Array] = {}


class ArrayExperiments(Experiments):
    def tensor(self, values: Array, beside: Any = None) -> Array:
        return values.copy()

    def write(self, weight: Array, values: Array) -> None:
        weight[...] = values

    def substitute(self, tensor: Any, values: Array, on_gradient: OnGradient) -> Any:
        raise NotImplementedError

    def differentiate(self, run: Callable[..., Any], inputs: Sequence[Any], parameters: Sequence[Any]) -> list[Any]:
        raise NotImplementedError


class ReplayHooks(ArrayHooks):
    experiments = ArrayExperiments()

    def __init__(self, runner: Runner, role: str, inputs: Inputs) -> None:
        super().__init__(runner.framework, {})
        self._runner, self._role, self._inputs = runner, role, inputs
        self._observer: Observer | None = None
        self._wants_ops = True
        calls = {call.path: call for call in reversed(self._collect().modules)}
        self.modules: dict[str, ReplayedModule] = {}
        self._module("", calls)
        self.weights: dict[str, Array] = {}
        copies: dict[int, Array] = {}
        for name, given in runner.weights().items():
            path, _, label = name.rpartition(".")
            module = self._module(path, calls)
            state = module.buffers if path in calls and label in calls[path].buffers else module.parameters
            state[label] = self.weights[name] = copies.setdefault(id(given), np.array(given))
        for path in calls:
            self._module(path, calls)
        self._loaded = self._digests()

    @contextmanager
    def observe(self, observer: Observer, apis: bool) -> Iterator[None]:
        self._observer, self._wants_ops = observer, apis
        yield

    def is_module(self, value: Any) -> bool:
        return isinstance(value, ReplayedModule)

    def children(self, module: ReplayedModule) -> Iterable[tuple[str, Any]]:
        return module.children.items()

    def parameters(self, module: ReplayedModule) -> Mapping[str, Any]:
        return module.parameters

    def buffers(self, module: ReplayedModule) -> Mapping[str, Any]:
        return module.buffers

    def library_paths(self) -> tuple[str, ...]:
        return (str(Path(__file__)),)

    def load_changed(self) -> None:
        digests = self._digests()
        if changed := [name for name in digests if digests[name] != self._loaded[name]]:
            self._runner.load({name: self.weights[name].copy() for name in changed})
        self._loaded = digests

    def _digests(self) -> dict[str, int]:
        return {name: xxhash.xxh3_128_intdigest(values.tobytes()) for name, values in self.weights.items()}

    def replay(self) -> None:
        self.load_changed()
        calls, given = self._collect().outermost, self._runner.weights()
        arrays: dict[int, Array] = {id(values): self.weights[name] for name, values in given.items()}
        for call in calls:
            self._replay(call, arrays)

    def _replay(self, call: ReplayedCall, arrays: dict[int, Array]) -> None:
        inputs, outputs = (
            tuple(arrays.setdefault(id(given), np.asarray(given).view()) for given in values)
            for values in (call.inputs, call.outputs)
        )

        def run(*_: Any) -> tuple[Array, ...]:
            for inner in call.inside or ():
                self._replay(inner, arrays)
            return outputs

        assert self._observer is not None
        if call.inside is None:
            self._observer.call_api(Api("Op", call.op), run, inputs, {})
        else:
            self._observer.call_module(self.modules.get(call.path), run, inputs, {})

    def _collect(self) -> CallCollector:
        collector = CallCollector(self._wants_ops)
        args, kwargs = self._inputs.filled({key: given.values.copy() for key, given in self._inputs.tensors.items()})
        with naming_failures(self._role, "Check that `inputs` are what it takes."):
            self._runner.run(kwargs or args, {}, cast(DumpBuilder, collector))
        return collector

    def _module(self, path: str, calls: Mapping[str, ReplayedCall]) -> ReplayedModule:
        """A layer that the table of ops knows has PyTorch's layout, and so counts as a framework's own class."""
        if path not in self.modules:
            op = calls[path].op if path in calls else ""
            home = __name__ if traits_of(op) else ""
            self.modules[path] = type(op, (ReplayedModule,), {"__module__": home})()
            if path:
                parent, _, name = path.rpartition(".")
                self._module(parent, calls).children[name] = self.modules[path]
        return self.modules[path]


@contextmanager
def replayed(runner: Runner, role: str, inputs: Inputs | None) -> Iterator[tuple[LiveModel, Run]]:
    """The model and its run. On leaving, the runner has the weights that the modules then hold."""
    if inputs is None:
        raise MsprobeError(f"The {role} model shows its layers only as it runs. Give `inputs`.")
    hooks = ReplayHooks(runner, role, inputs)
    model = LiveModel(hooks, hooks.modules[""], role)
    snapshot = model.snapshot()

    def run(observing: Observing) -> None:
        with model.restoring(snapshot), observing():
            hooks.replay()

    try:
        yield model, run
    finally:
        hooks.load_changed()


def _lies_in(call: ReplayedCall, path: str) -> bool:
    if call.path == path:
        return call.inside is None
    return not path or call.path.startswith(f"{path}.")


def _arrays(given: Any) -> list[Any]:
    if isinstance(given, Mapping):
        given = list(given.values())
    if isinstance(given, list | tuple):
        return [array for item in given for array in _arrays(item)]
    return [given] if isinstance(given, ConvertsToArray) else []
