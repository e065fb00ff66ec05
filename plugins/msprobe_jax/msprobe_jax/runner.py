"""A Flax module in `compare_models` and `copy_weights`."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from msprobe_core.errors import MsprobeError
from msprobe_core.experiment.runner import ModuleOutput, Runner
from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.building.builder import DumpBuilder
from msprobe_jax.functions import finished
from msprobe_jax.interpreter import Interpreter, Planner
from msprobe_jax.marks import Marker, Path, Variables, is_array, note, path_of
from msprobe_jax.modules import linen_calls, linen_variables, nnx_calls, nnx_state, nnx_variables
from msprobe_jax.report import StepReport
from msprobe_jax.values import Value, events_in


class FlaxRunner(Runner):
    framework = "jax"
    can_replace = False
    has_gradients = True

    def __init__(self, model: Any) -> None:
        self._model, self._marker, self._planner = model, Marker(keeps_dropout=False), Planner()
        self._call: Callable[..., Any] = lambda module, /, *args, **kwargs: module(*args, **kwargs)
        self._forward: tuple[Any, Any] | None = None
        """The trace, and the structure of what it returns. A runner is given the same inputs each time."""

    @abstractmethod
    def _variables(self) -> Variables: ...

    @abstractmethod
    def _with(self, arrays: dict[Path, Any]) -> Any:
        """A copy of the model with these weights."""

    @abstractmethod
    def _store(self, arrays: dict[Path, Any]) -> None: ...

    @abstractmethod
    def _calls(self) -> AbstractContextManager[None]: ...

    def use_call(self, call: Callable[..., Any]) -> None:
        self._call, self._forward = call, None

    def run(self, inputs: Any, replacements: Mapping[ModuleOutput, Array], dump: DumpBuilder) -> Any:
        self._leaves, self._structure = jax.tree.flatten(((), inputs) if isinstance(inputs, Mapping) else (inputs, {}))
        self._data = {place: jnp.asarray(leaf) for place, leaf in enumerate(self._leaves) if is_array(leaf)}
        arguments = self._variables(), self._data
        if self._forward is None:
            self._forward = self._trace(self._apply, *arguments)
        dump.environment.update(version=jax.__version__, device=jax.default_backend())
        self._report = StepReport(dump, is_first_step=True)
        outputs = self._interpret(self._forward[0], arguments, self._report)
        return self._forward[1].unflatten([np.asarray(value.array) for value in outputs])

    def differentiate(self, gradients: list[Array | None], dump: DumpBuilder) -> None:
        # As for a live model: whole numbers beside the main input are masks, labels or positions.
        floats = (place for place, array in self._data.items() if jnp.issubdtype(array.dtype, jnp.floating))
        tracked = [place for place in floats if place == min(self._data) or (np.asarray(self._data[place]) % 1).any()]
        seeds = {place: seed for place, seed in enumerate(gradients) if seed is not None}

        def backward(variables: Variables, data: dict[int, Any], seeds: dict[int, Any]) -> Any:
            def forward(parameters: dict[Path, Any], inputs: dict[int, Any]) -> dict[int, Any]:
                outputs = jax.tree.leaves(self._apply(variables._replace(parameters=parameters), data | inputs))
                return {place: outputs[place] for place in seeds}

            _, pull_back = jax.vjp(forward, variables.parameters, {place: data[place] for place in tracked})
            found = pull_back(seeds)
            note("gradients", loss={}, weights=variables.parameters, gradients=found[0])
            return found

        arguments = self._variables(), self._data, seeds
        report = StepReport(dump, is_first_step=True, forward=self._report)
        self._interpret(self._trace(backward, *arguments)[0], arguments, report)

    def weights(self) -> Mapping[str, Any]:
        names = self._report.names
        return {
            part.name: names.shown_part(whole, part)
            for whole in self._paths
            if whole in names.paths
            for part in names.parts(whole)
        }

    def load(self, weights: Mapping[str, Array]) -> None:
        names, variables, changed = self._report.names, self._variables(), {}
        for whole in self._paths.keys() & names.paths:
            if parts := [part for part in names.parts(whole) if part.name in weights]:
                array = np.array({**variables.parameters, **variables.buffers}[self._paths[whole]])
                for part in parts:
                    array.flat[part.taken_from(np.arange(array.size).reshape(array.shape))] = weights[part.name]
                changed[self._paths[whole]] = jnp.asarray(array)
        self._store(changed)

    def _apply(self, variables: Variables, data: dict[int, Any]) -> Any:
        args, kwargs = self._structure.unflatten((dict(enumerate(self._leaves)) | data).values())
        return self._call(self._with({**variables.parameters, **variables.buffers}), *args, **kwargs)

    def _trace(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
        with self._marker.marking(), self._calls():
            jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        return jaxpr, jax.tree.structure(shapes)

    def _interpret(self, jaxpr: Any, arguments: tuple[Any, ...], report: StepReport) -> list[Value]:
        values = jax.tree.map(Value, arguments)
        self._paths = {value: path for group in values[0] for path, value in group.items()}
        interpreter, inputs = Interpreter(self._planner), jax.tree.leaves(values)
        outputs = interpreter.run(jaxpr, inputs)
        if interpreter.unseen or not events_in(interpreter.items, "call"):
            raise MsprobeError(
                "No module of the Flax model can be seen to run. Call it outside `shard_map` and `pmap`."
            )
        report.add(finished(interpreter.items, inputs, outputs, ""))
        return outputs


class LinenRunner(FlaxRunner):
    def __init__(self, model: Any) -> None:
        if model.scope is None:
            raise MsprobeError("A linen module has no weights of its own. Give `model.bind(variables)`.")
        super().__init__(model)

    def _variables(self) -> Variables:
        return linen_variables(self._model)

    def _with(self, arrays: dict[Path, Any]) -> Any:
        module, variables = self._model.unbind()
        variables = {name: _replaced(tree, arrays) for name, tree in variables.items()}
        keys = {name: key.as_jax_rng() for name, key in self._model.scope.rngs.items()}
        return module.bind(variables, rngs=keys, mutable=[name for name in variables if name != "params"])

    def _store(self, arrays: dict[Path, Any]) -> None:
        for tree in self._model.variables.values():
            if not isinstance(tree, dict):
                raise MsprobeError("Frozen variables cannot take weights. Bind `flax.core.unfreeze(variables)`.")
            _update(tree, _replaced(tree, arrays))

    def _calls(self) -> AbstractContextManager[None]:
        return linen_calls(self._marker)


class NnxRunner(FlaxRunner):
    def _variables(self) -> Variables:
        return nnx_variables(self._model)

    def _with(self, arrays: dict[Path, Any]) -> Any:
        from flax import nnx

        return _with_values(nnx.clone(self._model), arrays)

    def _store(self, arrays: dict[Path, Any]) -> None:
        _with_values(self._model, arrays)

    def _calls(self) -> AbstractContextManager[None]:
        return nnx_calls(self._marker)


def _with_values(model: Any, arrays: dict[Path, Any]) -> Any:
    for path, (variable, _) in nnx_state(model).items():
        if path in arrays:
            variable.set_raw_value(arrays[path])
    return model


def _replaced(tree: Any, arrays: dict[Path, Any]) -> Any:
    return jax.tree.map_with_path(lambda keys, leaf: arrays.get(path_of(keys), leaf), tree)


def _update(tree: dict[str, Any], new: dict[str, Any]) -> None:
    """In place, since the user's `variables` and the bound submodules hold the inner dictionaries."""
    for key, value in new.items():
        if isinstance(value, dict):
            _update(tree[key], value)
        else:
            tree[key] = value
