"""Find the smallest module whose compiled form departs from its eager form, and the stage that brings that about."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple, get_args

from msprobe_core.compare.predict.constants import LARGEST_OUTPUT_ERROR
from msprobe_core.compare.predict.precision import Rounding
from msprobe_core.experiment.models import LiveModel
from msprobe_core.experiment.results.leaves import LeafFinder
from msprobe_core.experiment.results.outputs import output_error
from msprobe_core.experiment.results.seeds import Arrays, projection, random_seeds
from msprobe_core.experiment.rounding import round_weights
from msprobe_core.numerics.dtypes import roundoff
from msprobe_core.record.backend import Args, Kwargs
from msprobe_core.record.calls.module_tree import ModulePath, ModuleTree
from msprobe_core.record.experiments import Compiler, SavedCall, Stage
from msprobe_core.record.isolation.arrays import error_and_rms
from msprobe_core.record.isolation.golden import GRADIENT
from msprobe_core.record.isolation.observers import AroundModules
from msprobe_core.record.values import nested


class CompiledDifference(NamedTuple):
    """Of one output or gradient between the compiled and the eager form."""

    path: str
    """Such as `output.0`, `input.0.grad` or `fc.weight.grad`."""
    error: float
    bound: float

    @property
    def is_beyond(self) -> bool:
        return self.error > self.bound


class StageDeparture(NamedTuple):
    place: ModulePath
    difference: CompiledDifference
    stage: Stage


class CallSaver(AroundModules):
    """Saves the first call of the `chosen` modules, or without them of the outermost ones.

    With `most_calls`, also later calls whose inputs have other shapes, since those are compiled anew.
    """

    def __init__(
        self, tree: ModuleTree, compiler: Compiler, chosen: Collection[int] | None = None, most_calls: int = 1
    ) -> None:
        super().__init__(tree, self.save)
        self.saved: dict[Hashable, tuple[ModulePath, SavedCall]] = {}
        self._compiler, self._chosen, self._most_calls = compiler, chosen, most_calls
        self._counts: Counter[str] = Counter()

    def save(self, place: ModulePath, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        is_wanted = self.depth == 1 if self._chosen is None else id(place.module()) in self._chosen
        if is_wanted and self._counts[place.path] < self._most_calls:
            key = place.path, *(getattr(value, "shape", None) for value in (*args, *kwargs.values()))
            if key not in self.saved:
                self._counts[place.path] += 1
                self.saved[key] = place, self._compiler.save_call(args, kwargs)
        return func(*args, **kwargs)


class Replay:
    """One saved call of a module, run again eagerly and compiled: forward, and back from fixed random gradients."""

    def __init__(self, model: LiveModel, place: ModulePath, call: SavedCall, precision: str, gradients: bool) -> None:
        self.place = place
        self._call, self._precision, self._gradients = call, precision, gradients
        self._model = LiveModel(model.hooks, place.module(), model.role)
        self._snapshot = self._model.snapshot()
        self.seeds: Arrays = {}
        self.shapes: list[tuple[int, ...]] = []
        """Of its inputs."""
        self.eager = self.run(self._model.module)
        noisy = self.run(self._model.module, is_rounded=True)
        self._floors = {path: _error(noisy, self.eager, path) for path in self.eager}

    def run(self, function: Callable[..., Any], is_rounded: bool = False) -> Arrays:
        model = self._model
        with model.restoring(self._snapshot) as interrupts, model.experiments.without_dropout(), self._call() as call:
            return interrupts.allowing(self._run, function, *call, is_rounded)

    def _run(self, function: Callable[..., Any], args: Args, kwargs: Kwargs, is_rounded: bool) -> Arrays:
        model, results = self._model, Arrays()
        kind = model.hooks.tensors.type
        tensors = nested.argument_tensors(args, kwargs, kind)
        self.shapes = [tuple(tensor.shape) for tensor in tensors.values()]
        if is_rounded:
            given = [(tensors[path], values) for path, values in model.read_all(tensors).items()]
            held = self._snapshot.values_of(weight.tensor for weight in model.weights())
            round_weights(model, [*held, *given], self._precision)
        tracked = {
            id(tensor): path
            for path, tensor in tensors.items()
            if model.hooks.tensors.describe(tensor)["requires_grad"]
        }
        parameters = model.named_parameters()

        def forward(*given: Any) -> Any:
            swaps = dict(zip(tracked, given))
            call = nested.map_arguments(args, kwargs, kind, lambda _, tensor: swaps.get(id(tensor), tensor))
            finder = LeafFinder(model.hooks)
            finder.add_output(function(*call[0], **call[1]))
            results.update((path, leaf.values) for path, leaf in finder.read().items() if leaf.values is not None)
            outputs = finder.tensors()
            self.seeds = self.seeds or random_seeds({path: results[path] for path in outputs if path in results})
            return projection(model, outputs, self.seeds) if self._gradients else None

        inputs = [tensors[path] for path in tracked.values()]
        gradients = model.experiments.differentiate(forward, inputs, list(parameters.values()))
        names = (f"{name}{GRADIENT}" for name in (*tracked.values(), *parameters))
        return results | model.read_all(dict(zip(names, gradients)))

    def differences(self, compiled: Arrays) -> list[CompiledDifference]:
        """A code generator has its own approximations of exp and tanh, as another platform has."""
        rounding = Rounding(roundoff(self._precision), same_platform=False)
        sizes = {
            path: error_and_rms(compiled[path], values)[1]
            for path, values in self.eager.items()
            if not path.endswith(GRADIENT) and path in compiled and compiled[path].shape == values.shape and values.size
        }
        scale = max((eager for _, eager in sizes.values()), default=0.0)
        found = [
            CompiledDifference(path, _error(self.eager, compiled, path), 0.0)
            for path in compiled
            if path not in self.eager
        ]
        for path, floor in self._floors.items():
            bound = rounding.bound(floor, path.endswith(GRADIENT))
            if not path.endswith(GRADIENT) and not (path in sizes and rounding.is_negligible(sizes[path], scale)):
                bound = min(bound, LARGEST_OUTPUT_ERROR)
            found.append(CompiledDifference(path, _error(compiled, self.eager, path), bound))
        return found

    def children(self, compiler: Compiler) -> list["Replay"]:
        """The calls of modules that this one makes directly."""
        tree = ModuleTree(self._model.hooks)
        tree.add(self._model.module, self.place.path)
        del tree.places[id(self._model.module)]
        saver = CallSaver(tree, compiler)
        with self._model.hooks.observe(saver, apis=False):
            self.run(self._model.module)
        return [Replay(self._model, *saved, self._precision, self._gradients) for saved in saver.saved.values()]


def departures(replay: Replay, compiler: Compiler) -> tuple[list[StageDeparture], float]:
    """The smallest modules within this one that depart when compiled, and the error of its own compiled outputs."""

    def compare(stage: Stage) -> list[CompiledDifference]:
        return replay.differences(replay.run(compiler.compile(replay.place.module(), stage)))

    *earlier, last = get_args(Stage)
    differences = compare(last)
    error = max((difference.error for difference in differences if not difference.path.endswith(GRADIENT)), default=0.0)
    worst = next((difference for difference in differences if difference.is_beyond), None)
    if worst is None:
        return [], error
    inner = [found for child in replay.children(compiler) for found in departures(child, compiler)[0]]
    if inner:
        return inner, error
    stage = next((stage for stage in earlier if any(departure.is_beyond for departure in compare(stage))), last)
    return [StageDeparture(replay.place, worst, stage)], error


def _error(ours: Arrays, eager: Arrays, path: str) -> float:
    """A gradient that is absent is zero."""
    if path not in ours or ours[path].shape != eager[path].shape:
        return float(path in ours or not path.endswith(GRADIENT) or eager[path].any())
    return output_error(ours[path], eager[path])
