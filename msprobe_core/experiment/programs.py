"""A model with its inputs, its call and its loss: one side of an experiment, which can be run many times."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from msprobe_core.experiment.models import Inputs, LiveModel
from msprobe_core.experiment.rounding import round_weights
from msprobe_core.numerics.dtypes import Array, numpy_dtype
from msprobe_core.record.isolation import nested
from msprobe_core.record.isolation.arrays import arranged, best_layout, same_axes

Arrays = dict[str, Array]
Hidden = Callable[..., Any]
"""Runs `action(*args)` out of a recorder's sight."""
Observing = Callable[[], AbstractContextManager[Hidden]]

_AGREE = 0.5  # outputs of different shapes are the same output if they are this close; unrelated ones are √2 apart


class OutputPair(NamedTuple):
    path: str
    golden_path: str
    axes: tuple[int, ...]


def unhidden(action: Callable[..., Any], *args: Any) -> Any:
    return action(*args)


class Program:
    def __init__(
        self, model: LiveModel, inputs: Inputs, call: Callable[..., Any] | None, loss: Callable[[Any], Any] | None
    ) -> None:
        self.model = model
        self.seeds: Arrays = {}
        """Without a loss: the gradient that each output is given, by path."""
        self.has_gradients = False
        self._inputs, self._loss = inputs, loss
        self._call = call or (lambda module, /, *args, **kwargs: module(*args, **kwargs))
        self._snapshot = model.snapshot()

    def weights_changed(self) -> None:
        self._snapshot = self.model.snapshot()

    @contextmanager
    def _prepared(self, precision: str | None = None) -> Iterator[None]:
        """Without dropout and compilers, and with weights rounded to `precision`. Leaving it restores the model."""
        model = self.model
        with ExitStack() as undo:
            undo.enter_context(model.restoring(self._snapshot))
            undo.enter_context(model.experiments.without_dropout())
            undo.enter_context(model.experiments.uncompiled(model.module))
            if precision is not None:
                round_weights(model, self._snapshot, precision)
            yield

    def run(self, observing: Observing = lambda: nullcontext(unhidden), precision: str | None = None) -> Arrays:
        """One pass, forward and back. Returns the outputs by path, and the loss."""
        model, kind = self.model, self.model.hooks.tensors.type
        results: Arrays = {}
        args, kwargs = model.arguments(self._inputs)
        data = [tensor for tensor in nested.argument_tensors(args, kwargs, kind).values() if self._is_data(tensor)]
        data = list({id(tensor): tensor for tensor in data}.values()) if self.has_gradients else []

        def forward(*tracked: Any) -> Any:
            swaps = dict(zip(map(id, data), tracked))
            given = nested.map_arguments(args, kwargs, kind, lambda _, tensor: swaps.get(id(tensor), tensor))
            with model.naming_failures(
                "Check that `inputs` are what it takes, or make the call yourself with `call=`."
            ):
                output = self._call(model.module, *given[0], **given[1])
            tensors = nested.output_tensors(output, kind)
            if self._loss is not None:
                with model.naming_failures(
                    "That was in `loss`, which takes what the model returns and gives a scalar."
                ):
                    tensors["loss"] = self._loss(output)
                    if not isinstance(tensors["loss"], kind) or any(size != 1 for size in tensors["loss"].shape):
                        raise TypeError("the loss is not a tensor of one element")
            results.update(hidden(read_all, model, tensors) or {})
            return tensors["loss"] if self._loss is not None else hidden(projection, model, tensors, self.seeds)

        with self._prepared(precision), observing() as hidden:
            if not self.has_gradients:
                forward()
            else:
                with model.naming_failures("That was in the backward pass, which `gradients=False` leaves out."):
                    model.experiments.differentiate(forward, data, model.parameters())
        return results

    def _is_data(self, tensor: Any) -> bool:
        """Floats that are all whole numbers are masks, labels or positions, and get no gradient."""
        values = self.model.read(tensor)
        return values is not None and "float" in values.dtype.name and not np.array_equal(values, np.rint(values))


def read_all(model: LiveModel, tensors: Mapping[str, Any]) -> Arrays:
    arrays = {path: model.read(tensor) for path, tensor in tensors.items() if tensor is not None}
    return {path: values.copy() for path, values in arrays.items() if values is not None and values.size}


def projection(model: LiveModel, tensors: Mapping[str, Any], seeds: Arrays) -> Any:
    """A scalar whose gradients for the outputs are the seeds."""
    terms = []
    for path, seed in seeds.items():
        if path in tensors and tuple(tensors[path].shape) == seed.shape:
            weights = model.experiments.tensor(seed.astype(numpy_dtype(model.dtype_of(tensors[path]))), tensors[path])
            terms.append((tensors[path] * weights).sum())
    return sum(terms[1:], terms[0]) if terms else None


def random_seeds(outputs: Arrays) -> Arrays:
    """A gradient for each output, or for the loss if that comes first.

    Random, since a plain sum has no gradient through a softmax or a normalisation. The scale suits float16.
    """
    floating = {path: values for path, values in outputs.items() if "float" in values.dtype.name}
    for path, values in list(floating.items())[:1]:
        if values.size == 1:
            return {path: np.ones(values.shape, np.float32)}
    generator = np.random.default_rng(0)
    return {
        path: np.asarray(generator.standard_normal(values.shape, np.float32) * values.size**-0.25, np.float32)
        for path, values in floating.items()
    }


def pair_outputs(ours: Arrays, theirs: Arrays) -> list[OutputPair]:
    """By path if both return the same structure, else each with the closest one of its size."""
    alike = [(path, values.shape) for path, values in ours.items()] == [(p, v.shape) for p, v in theirs.items()]
    if alike:
        return [OutputPair(path, path, ()) for path in ours]
    pairs, free = [], dict(theirs)
    for path, values in ours.items():
        rivals = [(*best_layout(values, other), key) for key, other in free.items() if other.size == values.size]
        error, axes, key = min(rivals, default=(0.0, (), ""))
        if key and (error < _AGREE or same_axes(values.shape, free[key].shape)):
            pairs.append(OutputPair(path, key, axes))
            del free[key]
    return pairs


def share_seeds(target: Program, golden: Program, ours: Arrays, theirs: Arrays, pairs: list[OutputPair]) -> None:
    """Give both models the same gradients, for the outputs that both have."""
    shared = {pair.golden_path for pair in pairs}
    golden.seeds = random_seeds({path: values for path, values in theirs.items() if path in shared})
    target.seeds = {
        pair.path: arranged(golden.seeds[pair.golden_path], pair.axes, ours[pair.path].shape)
        for pair in pairs
        if pair.golden_path in golden.seeds
    }
