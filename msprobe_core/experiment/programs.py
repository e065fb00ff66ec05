"""A model with its inputs, its call and its loss: one side of an experiment, which can be run many times."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msprobe_core.errors import MsprobeError
from msprobe_core.experiment.inputs import Inputs
from msprobe_core.experiment.models import LiveModel
from msprobe_core.experiment.results.leaves import LeafFinder, Leaves
from msprobe_core.experiment.results.seeds import Arrays, outputs_behind_loss, projection
from msprobe_core.experiment.rounding import round_weights
from msprobe_core.experiment.state.interrupts import Interrupts
from msprobe_core.experiment.state.snapshot import ModelSnapshot, same_bits
from msprobe_core.numerics.dtypes import is_float
from msprobe_core.record.backend import Args, Kwargs
from msprobe_core.record.calls.module_tree import ModuleTree, named_modules
from msprobe_core.record.isolation.observers import Around, AroundModules
from msprobe_core.record.values.nested import output_tensors

T = TypeVar("T")
Function = Callable[..., Any]
PerModel = Function | tuple[Function | None, Function | None] | None
Hidden = Callable[..., Any]
"""Runs `action(*args)` out of a recorder's sight."""
Observing = Callable[[], AbstractContextManager[Hidden]]


def per_model(option: PerModel, name: str) -> tuple[Function | None, ...]:
    functions = tuple(option) if isinstance(option, tuple | list) else (option, option)
    if len(functions) != 2 or not all(function is None or callable(function) for function in functions):
        raise MsprobeError(
            f"`{name}` must be a function, or two: the target's and the golden one. It is {option!r:.80}."
        )
    return functions


def unhidden(action: Callable[..., Any], *args: Any) -> Any:
    return action(*args)


def unobserved() -> AbstractContextManager[Hidden]:
    return nullcontext(unhidden)


@dataclass
class PassResults:
    outputs: Leaves = field(default_factory=dict)
    """What the call returned, and the user's loss."""
    arguments: Leaves = field(default_factory=dict)
    """As the call left them."""
    state: Leaves = field(default_factory=dict)
    """The floating tensors other than parameters that the modules hold after the call."""
    changed: set[str] = field(default_factory=set)
    """The paths of the arguments and the state that the call changed."""
    gradients: Arrays = field(default_factory=dict)
    """Of the inputs by their paths, and of the wanted parameters by their names."""
    behind_loss: frozenset[str] = frozenset()
    replaceable: Collection[str] = ()
    """The paths of the loss and of the outputs that isolation can replace: those in plain containers."""


class Program:
    def __init__(
        self, model: LiveModel, inputs: Inputs, call: Callable[..., Any] | None, loss: Callable[[Any], Any] | None
    ) -> None:
        self.model = model
        self.seeds: Arrays = {}
        """Without a loss: the gradient that each output is given, by path."""
        self.has_gradients = False
        self._loss = loss
        self._call = call or (lambda module, /, *args, **kwargs: module(*args, **kwargs))
        self._take(inputs)
        self.weights_changed()

    def _take(self, inputs: Inputs) -> None:
        self._inputs, self._keeps_large = inputs, self.model.has_large_inputs(inputs)
        self._has_run = False
        self._tracks_inputs = True

    def given(self, inputs: Inputs) -> "Program":
        """The same program on another batch. The two share the copy of the model's state."""
        program = copy(self)
        program._take(inputs)
        return program

    def weights_changed(self) -> None:
        roots = self.model.module, self._call, self._loss, *self._inputs.shared.values()
        self._snapshot = ModelSnapshot(self.model.hooks, roots)

    def restore(self) -> None:
        self._snapshot.restore()

    def restoring(self) -> AbstractContextManager[Interrupts]:
        return self.model.restoring(self._snapshot)

    def drive(self, around: Around, action: Callable[[Callable[[], LeafFinder]], T]) -> T:
        """A pass of the caller's own. `action` gets a function that makes the call, with `around` at each module."""
        model, tree = self.model, ModuleTree(self.model.hooks)
        tree.add(model.module)
        tensors = model.input_tensors(self._inputs, self._keeps_large)

        def forward() -> LeafFinder:
            finder = LeafFinder(model.hooks)
            with model.hooks.observe(AroundModules(tree, around), apis=False):
                finder.add_output(self._forward(*self._inputs.filled(tensors))[0])
            return finder

        with self.restoring() as interrupts, self._prepared(None):
            return interrupts.allowing(action, forward)

    def run(self, observing: Observing = unobserved) -> Arrays:
        """One pass. Returns the numbers among the outputs by path, and the loss."""
        outputs = self.execute(observing).outputs
        return {path: leaf.values for path, leaf in outputs.items() if leaf.values is not None and leaf.values.size}

    def survey(self) -> PassResults:
        """A forward pass that also finds what the call changes, and which outputs have gradients."""
        try:
            return self.execute(is_survey=True)
        except MsprobeError:
            if not self._tracked():
                raise
        self._tracks_inputs = False  # the model may hand an input to NumPy, which refuses one that has a gradient
        return self.execute(is_survey=True)

    def execute(
        self,
        observing: Observing = unobserved,
        precision: str | None = None,
        weights: Collection[str] = (),
        is_survey: bool = False,
    ) -> PassResults:
        """One pass, forward and back, with the weights rounded to `precision`. The model is then as before.

        The results have the gradients of the inputs and of the named `weights`.
        """
        if self._keeps_large and not self._has_run:
            self._has_run = True
            try:
                self.execute(is_survey=True)
            except MsprobeError:  # it needs all its inputs in its own dtype
                self._keeps_large = False
        with self.restoring() as interrupts, self._prepared(precision):
            tensors = self.model.input_tensors(self._inputs, self._keeps_large)
            with observing() as hidden:
                return interrupts.allowing(self._pass, tensors, hidden, weights, is_survey)

    @contextmanager
    def _prepared(self, precision: str | None) -> Iterator[None]:
        model = self.model
        with ExitStack() as undo:
            undo.enter_context(model.experiments.without_dropout())
            undo.enter_context(model.experiments.uncompiled(model.module))
            if precision is not None:
                round_weights(model, self._snapshot.values_of(weight.tensor for weight in model.weights()), precision)
            yield

    def _tracked(self) -> list[int]:
        """The inputs that get gradients."""
        tracks = self.has_gradients and self._tracks_inputs
        return [key for key, given in self._inputs.tensors.items() if tracks and given.has_gradient]

    def _pass(self, tensors: dict[int, Any], hidden: Hidden, weights: Collection[str], is_survey: bool) -> PassResults:
        model, results = self.model, PassResults()
        tracked = self._tracked()
        paths: dict[int, str] = {}

        def forward(*copies: Any) -> Any:
            args, kwargs = self._inputs.filled(tensors | dict(zip(tracked, copies)))
            places = {id(tensor): path for path, tensor in (hidden(self._argument_tensors, args, kwargs) or {}).items()}
            paths.update((key, places[id(tensor)]) for key, tensor in zip(tracked, copies) if id(tensor) in places)
            before = self._held(args, kwargs) if is_survey else ({}, {})
            output, loss = self._forward(args, kwargs)
            scalar = hidden(self._read, results, output, loss, args, kwargs, is_survey)
            if is_survey:
                results.changed = _changed(before[0] | before[1], results.arguments | results.state)
                return None
            return scalar

        if not self.has_gradients:
            forward()
            return results
        parameters = model.named_parameters()
        with model.naming_failures("That was in the backward pass, which `gradients=False` leaves out."):
            found = model.experiments.differentiate(forward, [tensors[key] for key in tracked], [*parameters.values()])
        names = [*map(paths.get, tracked), *(name if name in weights else None for name in parameters)]
        results.gradients = hidden(model.read_all, {name: got for name, got in zip(names, found) if name}) or {}
        return results

    def _forward(self, args: Args, kwargs: Kwargs) -> tuple[Any, Any]:
        """The output, and the user's loss."""
        model = self.model
        with model.naming_failures("Check that `inputs` are what it takes, or make the call yourself with `call=`."):
            output = self._call(model.module, *args, **kwargs)
        if self._loss is None:
            return output, None
        with model.naming_failures("That was in `loss`, which takes what the model returns and gives a scalar."):
            loss = self._loss(output)
            if not isinstance(loss, model.hooks.tensors.type) or any(size != 1 for size in loss.shape):
                raise TypeError("the loss is not a tensor of one element")
        return output, loss

    def _read(self, results: PassResults, output: Any, loss: Any, args: Args, kwargs: Kwargs, is_survey: bool) -> Any:
        """Returns the scalar to differentiate."""
        finder = LeafFinder(self.model.hooks)
        finder.add_output(output)
        finder.add(loss, "loss")
        results.outputs = finder.read(with_gradients=is_survey and self.has_gradients)
        replaceable = {id(loss), *map(id, output_tensors(output, self.model.hooks.tensors.type).values())}
        results.replaceable = {path for path, tensor in finder.tensors().items() if id(tensor) in replaceable}
        results.arguments, results.state = self._held(args, kwargs)
        if is_survey and self.has_gradients:
            results.behind_loss = outputs_behind_loss(self.model, finder.tensors())
        return projection(self.model, finder.tensors(), self.seeds) if loss is None else loss

    def _argument_finder(self, args: Args, kwargs: Kwargs) -> LeafFinder:
        finder = LeafFinder(self.model.hooks, self._inputs.shared.values())
        for place, argument in enumerate(args):
            finder.add(argument, f"input.{place}")
        finder.add(kwargs, "kwargs")
        return finder

    def _argument_tensors(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        return self._argument_finder(args, kwargs).tensors()

    def _held(self, args: Args, kwargs: Kwargs) -> tuple[Leaves, Leaves]:
        """What the arguments and the modules hold now."""
        model = self.model
        finder = LeafFinder(model.hooks, model.named_parameters().values())
        for path, module in named_modules(model.hooks, model.module):
            buffers = model.hooks.buffers(module)
            attributes = {name: value for name, value in vars(module).items() if _may_be_state(model, value)}
            finder.add({**attributes, **buffers}, f"model.{path}".rstrip("."))
        finder.found = {path: tensor for path, tensor in finder.tensors().items() if is_float(model.dtype_of(tensor))}
        return self._argument_finder(args, kwargs).read(), finder.read()


def _may_be_state(model: LiveModel, value: Any) -> bool:
    return isinstance(value, (model.hooks.tensors.type, tuple, list))


def _changed(before: Leaves, after: Leaves) -> set[str]:
    def is_same(path: str) -> bool:
        old, new = before[path], after[path]
        return same_bits(new.values, old.values) if old.values is not None else bool(new.plain == old.plain)

    return (before.keys() ^ after.keys()) | {path for path in before.keys() & after.keys() if not is_same(path)}
