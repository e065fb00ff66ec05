"""Copy the golden model's weights into the target: all of them, or none."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from msprobe_core.errors import MsprobeError, did_you_mean
from msprobe_core.experiment.models import Frameworks, Inputs, LiveModel
from msprobe_core.experiment.weight_pairing import Slot, WeightPairing
from msprobe_core.numerics.dtypes import Array, is_float
from msprobe_core.ops.names import normal_name
from msprobe_core.plugins import Plugins
from msprobe_core.record.backend import Args, Kwargs
from msprobe_core.record.calls.module_tree import ModulePath, ModuleTree
from msprobe_core.record.isolation.observers import AroundModules

WeightMapping = Mapping[str, str | Callable[[Mapping[str, Array]], Any] | None]

_MOST_PROBLEMS = 8
_INPUT_FIRST = "Conv1D"  # Hugging Face's linear layer, whose weight is (in, out)


class Transfer(NamedTuple):
    """Where one of the target's weights came from."""

    golden: str
    """The golden weight's name; several, if a function of the mapping read several."""
    paired_by: str
    """`name`, `order of calls`, `order of definitions` or `mapping`."""
    transposed: bool = False


def copy_weights(
    target: Any, golden: Any, inputs: Any = None, *, mapping: WeightMapping | None = None
) -> dict[str, Transfer]:
    """Give the target the golden model's parameters and buffers. Returns their sources, by the target's names.

    Weights whose names differ are paired by class, shape and order: that of the calls on `inputs`, or else that of
    their definitions. If a weight has no partner or two, `MsprobeError` names it and nothing is copied.

    `mapping` decides by the target's name: a golden name, or a function that takes all golden arrays by name and
    returns the values. None leaves out a weight of either model.
    """
    frameworks = Frameworks()
    models = frameworks.model(target, "target"), frameworks.model(golden, "golden")
    given = None if inputs is None else frameworks.inputs(inputs)
    runs = None if given is None else tuple(_plain_call(model, given) for model in models)
    return transfer(*models, frameworks.plugins, runs, mapping or {})


def transfer(
    target: LiveModel,
    golden: LiveModel,
    plugins: Plugins,
    runs: tuple[Callable[[], Any], ...] | None,
    mapping: WeightMapping,
) -> dict[str, Transfer]:
    """`runs` call the two models. They are used only if names do not pair all weights."""
    ours, theirs = _slots(target, plugins, None), _slots(golden, plugins, None)
    arrays = _GoldenArrays(golden, theirs)
    values, sources = _apply_mapping(mapping, ours, theirs, arrays)
    settled = {id(slot.tensor) for slot in ours if slot.name in mapping}
    used = {id(slot.tensor) for slot in theirs if slot.name in arrays.read or mapping.get(slot.name, "") is None}

    def pair(by_calls: bool) -> WeightPairing:
        free = [s for s in ours if id(s.tensor) not in settled], [s for s in theirs if id(s.tensor) not in used]
        return WeightPairing(*free, by_calls)

    pairing = pair(False)
    if runs is not None and (pairing.problems or pairing.named != set(pairing.partner)):
        ours, theirs = _slots(target, plugins, runs[0]), _slots(golden, plugins, runs[1])
        pairing = pair(True)
    transposes = _transposes(pairing.partner)
    for slot, other in pairing.partner.items():
        is_transposed = transposes(slot, other)
        array = arrays[other.name]
        values[slot.name] = (array.reshape(other.axes).T if is_transposed else array).reshape(slot.shape)
        order = "order of definitions" if runs is None else "order of calls"
        sources[slot.name] = Transfer(other.name, "name" if slot in pairing.named else order, is_transposed)
    _refuse(pairing.problems + _conflicts(ours, values, sources), runs is not None)
    _write(target, [(slot.tensor, values[slot.name]) for slot in ours if slot.name in values])
    return {slot.name: sources[slot.name] for slot in ours if slot.name in sources}


class _GoldenArrays(Mapping[str, Array]):
    def __init__(self, golden: LiveModel, slots: list[Slot]) -> None:
        self._golden, self._tensors = golden, {slot.name: slot.tensor for slot in slots}
        self.read: list[str] = []

    def __getitem__(self, name: str) -> Array:
        if name not in self._tensors:
            raise MsprobeError(f"The golden model has no weight {name!r}.{did_you_mean(name, self._tensors)}")
        values = self._golden.read(self._tensors[name])
        if values is None:
            raise MsprobeError(f"The golden weight {name} has no values. Load the model onto a device first.")
        self.read.append(name)
        return values

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def _plain_call(model: LiveModel, inputs: Inputs) -> Callable[[], Any]:
    def run() -> None:
        args, kwargs = model.arguments(inputs)
        with model.restoring(model.snapshot()), model.naming_failures("Check that `inputs` are what it takes."):
            model.module(*args, **kwargs)

    return run


def _slots(model: LiveModel, plugins: Plugins, run: Callable[[], Any] | None) -> list[Slot]:
    registries = plugins.api_registries(model.hooks.framework)
    labels = {own: label for registry in registries for own, label in registry.arguments.items()}
    kinds = {own: kind for registry in registries for own, kind in registry.ops.items()}
    turns = None if run is None else _turns(model, run)
    slots = []
    for place, weight in enumerate(model.weights()):
        path, _, own = weight.name.rpartition(".")
        if own not in model.experiments.constants(weight.module):
            kind = normal_name(type(weight.module).__name__)
            shape = tuple(model.hooks.tensors.describe(weight.tensor)["shape"])
            turn = place if turns is None else turns(path)
            is_floating = is_float(model.dtype_of(weight.tensor))
            slots.append(Slot(weight, path, labels.get(own, own), kinds.get(kind, kind), shape, is_floating, turn))
    return slots


def _turns(model: LiveModel, run: Callable[[], Any]) -> Callable[[str], int | None]:
    """When each module first ends. One whose weights a layer uses without calling it has that layer's turn."""
    ends: dict[str, int] = {}
    tree, count = ModuleTree(model.hooks), itertools.count()
    tree.add(model.module)

    def around(place: ModulePath, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        output = func(*args, **kwargs)
        ends.setdefault(place.path, next(count))
        return output

    with model.experiments.uncompiled(model.module), model.hooks.observe(AroundModules(tree, around), apis=False):
        run()
    parents = {path.rsplit(".", depth)[0] for path in ends for depth in range(1, path.count(".") + 1)}

    def turn(path: str) -> int | None:
        while path not in ends and "." in path:
            path = path.rpartition(".")[0]
            if path in parents:
                return None
        return ends.get(path)

    return turn


def _apply_mapping(
    mapping: WeightMapping, ours: list[Slot], theirs: list[Slot], arrays: _GoldenArrays
) -> tuple[dict[str, Array], dict[str, Transfer]]:
    targets, goldens = {slot.name: slot for slot in ours}, {slot.name: slot for slot in theirs}
    values, sources = {}, {}
    for name, source in mapping.items():
        if name not in targets and (source is not None or name not in goldens):
            hint = did_you_mean(str(name), targets) or " Its keys are the names of the target's weights."
            raise MsprobeError(f"The mapping names {name!r}, which is no weight of the target.{hint}")
        if source is None:
            continue
        slot, before = targets[name], len(arrays.read)
        array = np.asarray(source(arrays)) if callable(source) else arrays[source]
        is_transposed = False
        if not callable(source) and goldens[source].form == slot.form:
            is_transposed = _transposes({})(slot, goldens[source])
            array = (array.reshape(goldens[source].axes).T if is_transposed else array).reshape(slot.shape)
        if array.shape != slot.shape:
            raise MsprobeError(
                f"The mapping gives {name} values of shape {list(array.shape)}, and it has {list(slot.shape)}."
                " Map it to a function that returns that shape."
            )
        values[name] = array
        sources[name] = Transfer(", ".join(dict.fromkeys(arrays.read[before:])), "mapping", is_transposed)
    return values, sources


def _transposes(partners: Mapping[Slot, Slot]) -> Callable[[Slot, Slot], bool]:
    """A square matrix does not show its layout. It has that of the other weights of the same two classes."""

    def classes(slot: Slot, other: Slot) -> tuple[type, type]:
        return type(slot.weight.module), type(other.weight.module)

    oblong = ((slot, other) for slot, other in partners.items() if len(set(slot.axes)) == len(slot.axes) == 2)
    votes = Counter((classes(slot, other), slot.axes != other.axes) for slot, other in oblong)

    def is_transposed(slot: Slot, other: Slot) -> bool:
        if len(slot.axes) != 2 or slot.axes[0] != slot.axes[1]:
            return slot.axes != other.axes
        pair = classes(slot, other)
        if bool(votes[pair, True]) != bool(votes[pair, False]):
            return bool(votes[pair, True])
        return (pair[0].__name__ == _INPUT_FIRST) != (pair[1].__name__ == _INPUT_FIRST)

    return is_transposed


def _conflicts(ours: list[Slot], values: dict[str, Array], sources: dict[str, Transfer]) -> list[str]:
    first: dict[int, str] = {}
    names = ((first.setdefault(id(slot.tensor), slot.name), slot.name) for slot in ours if slot.name in values)
    return [
        f"the target's {name} is tied to {twin}, but {sources[name].golden} and {sources[twin].golden} differ"
        for twin, name in names
        if twin != name and not np.array_equal(values[twin], values[name])
    ]


def _refuse(problems: list[str], has_run: bool) -> None:
    if problems:
        lines = problems[:_MOST_PROBLEMS] + [f"and {len(problems) - _MOST_PROBLEMS} more"] * (
            len(problems) > _MOST_PROBLEMS
        )
        raise MsprobeError(
            "No weight was copied:\n  "
            + "\n  ".join(lines)
            + "\nIf a layer lacks a weight, such as a bias, mend the layer. Settle the others with a mapping,"
            + " {target's name: golden name}, in which None leaves a weight out."
            + " Or give `inputs`, so that the order of calls can decide." * (not has_run)
        )


def _write(target: LiveModel, writes: list[tuple[Any, Array]]) -> None:
    before = target.snapshot()
    if {id(tensor) for tensor, _ in writes if 0 not in tensor.shape} - {id(tensor) for tensor, _ in before}:
        raise MsprobeError(
            "The target has weights without memory. Put it on a device, or call it once, before copying."
        )
    try:
        for tensor, values in writes:
            target.experiments.write(tensor, values)
    except BaseException:
        with target.restoring(before):
            raise
