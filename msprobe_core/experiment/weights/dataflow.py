"""Where each weight enters a model's computation, and which weights lie before it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from msprobe_core.experiment.models import LiveModel
from msprobe_core.experiment.programs import Hidden, unhidden
from msprobe_core.experiment.weights.slots import Slot
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.grouping import grouped
from msprobe_core.ops.names import kernel_name
from msprobe_core.record.backend import Api, Args, Kwargs, Observer, PassiveObserver
from msprobe_core.record.values import nested

Run = Callable[..., Any]
"""`Program.run`."""

_ELEMENTWISE = ("add", "sub", "mul", "div")


class Use(NamedTuple):
    """The first call in which a weight meets data."""

    turn: int
    bit: int
    ancestors: int
    """The bits of the weights that this data was computed from."""
    site: str
    """The path of the module that was running."""
    width: int | None
    """The length of the data's last axis."""


class Dataflow(NamedTuple):
    uses: dict[Slot, Use]
    """The model ran without the other weights."""
    sizes: set[int]
    """The lengths of the axes of its activations. The numbers of heads are among them."""


def trace(model: LiveModel, slots: list[Slot], run: Run) -> Dataflow:
    tracer = _Tracer(model, [slot for slot in slots if slot.is_required])
    observe(model, run, tracer, apis=True)
    return Dataflow(tracer.uses, tracer.sizes)


def observe(
    model: LiveModel, run: Run, observer: Observer, apis: bool, weights: Iterable[tuple[Slot, Array]] = ()
) -> None:
    """One pass with these weights. The run restores the model."""

    @contextmanager
    def observing() -> Iterator[Hidden]:
        for slot, values in weights:
            model.experiments.write(slot.tensor, values)
        with model.hooks.observe(observer, apis=apis):
            yield unhidden

    run(observing)


class _Mark(NamedTuple):
    tensor: Any
    """Held, so that no other tensor gets its id."""
    ancestors: int = 0
    weights: tuple[Slot, ...] = ()
    """If it is made of weights alone, as a transposed matrix is."""


class _Tracer(PassiveObserver):
    def __init__(self, model: LiveModel, slots: list[Slot]) -> None:
        self.uses: dict[Slot, Use] = {}
        self.sizes: set[int] = set()
        self._model, self._kind, self._slots = model, model.hooks.tensors.type, slots
        self._bits = {slot: 1 << place for place, slot in enumerate(slots)}
        self._by_tensor = grouped(slots, lambda slot: id(slot.tensor))
        self._marks: dict[int, _Mark] = {}
        self._running = [""]
        self._elementwise: dict[str, int] = {}
        """By module: the bits of its weights that are added to the data or multiplied with it."""
        self._turn = self._module_calls = 0

    def call_api(self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs, written: Any = None) -> Any:
        output = func(*args, **kwargs)
        given = self._marks_of(args, kwargs)
        made = list(nested.output_tensors(output, self._kind).values())
        if not made and api.in_place:
            made = [mark.tensor for mark in given[:1]]
        weights = tuple(dict.fromkeys(slot for mark in given for slot in mark.weights))
        data = [mark for mark in given if not mark.weights]
        if made and data:
            self._use(weights, data, kernel_name(api.name) in _ELEMENTWISE)
        for tensor in made:
            self._marks[id(tensor)] = _Mark(tensor, self._joined(data, weights), () if data else weights)
        return output

    def call_module(self, module: Any, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        path = self._model.paths.get(id(module))
        if path is None:
            return func(*args, **kwargs)
        data = [mark for mark in self._marks_of(args, kwargs) if not mark.weights]
        self._module_calls += 1
        number = self._module_calls
        self._running.append(path)
        try:
            output = func(*args, **kwargs)
            unseen = self._unseen(path) if data and number == self._module_calls else []
            self._use(unseen, data, False)
        finally:
            self._running.pop()
        for tensor in nested.output_tensors(output, self._kind).values():
            if unseen or id(tensor) not in self._marks:
                self._marks[id(tensor)] = _Mark(tensor, self._joined([*data, self._mark(tensor)], unseen))
        return output

    def _unseen(self, path: str) -> list[Slot]:
        """A module that calls no other may use its weights out of sight, as in a compiled kernel."""
        return [slot for slot in self._slots if slot not in self.uses and f"{slot.path}.".startswith(f"{path}.")]

    def _marks_of(self, args: Args, kwargs: Kwargs) -> list[_Mark]:
        return [self._mark(tensor) for tensor in nested.argument_tensors(args, kwargs, self._kind).values()]

    def _mark(self, tensor: Any) -> _Mark:
        if names := self._by_tensor.get(id(tensor)):  # a tied weight has the name that the running module gives it
            return _Mark(tensor, weights=(next((slot for slot in names if slot.path == self._running[-1]), names[0]),))
        if len(tensor.shape) > 2:
            self.sizes.update(tensor.shape)
        return self._marks.get(id(tensor), _Mark(tensor))

    def _joined(self, data: list[_Mark], weights: Iterable[Slot]) -> int:
        bits = 0
        for more in (*(mark.ancestors for mark in data), *(self._bits[slot] for slot in weights)):
            bits |= more
        return bits

    def _use(self, weights: Iterable[Slot], data: list[_Mark], is_elementwise: bool) -> None:
        self._turn += 1
        for slot in weights:
            if slot in self.uses:
                continue
            ancestors, shape = self._joined(data, ()), data[0].tensor.shape
            if is_elementwise:  # `x * a * exp(b)` may be written in either order, so the order shows nothing
                earlier = self._elementwise.get(slot.path, 0)
                self._elementwise[slot.path] = earlier | self._bits[slot]
                ancestors &= ~earlier
            width = shape[-1] if len(shape) else None
            self.uses[slot] = Use(self._turn, self._bits[slot], ancestors, self._running[-1], width)
