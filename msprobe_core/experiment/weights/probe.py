"""Run both models with a proposed pairing, and measure how well they agree at each layer.

Both get random weights for this, of a size at which every weight matters. With real ones an untrained attention is
nearly uniform, and hardly tells its queries from its keys.
"""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from msprobe_core.experiment.models import LiveModel, cast
from msprobe_core.experiment.weights.dataflow import Dataflow, Run, observe
from msprobe_core.experiment.weights.mapping import Mapped
from msprobe_core.experiment.weights.proposal import Proposal
from msprobe_core.experiment.weights.slots import Slot
from msprobe_core.numerics.dtypes import Array, is_float, roundoff
from msprobe_core.record.backend import Args, Kwargs, PassiveObserver
from msprobe_core.record.isolation.arrays import arranged, best_layout
from msprobe_core.record.values import nested

_NOISE = 1_000_003  # random numbers are drawn once and repeated; a prime count makes no two rows alike
_MOST_CALLS = 3  # of a module that runs in a loop
_ROUNDINGS = 8
_FINEST = 1e-3  # whatever the dtypes say, since a product may run in TF32
_RELATED = 0.7  # an input this near to the golden one is replaced with it, so that a fault stays in its place
_FEWEST = 16  # fewer elements point the same way by chance


class Distance(NamedTuple):
    value: float
    """1 less the cosine: 0 for values that differ by a factor, and 1 for unrelated ones. 0 too within rounding."""
    size: int


Distances = dict[Hashable, Distance]
"""By the target's module, the number of its call, and `input` or `output`."""
Boundaries = dict[tuple[str, int, str], list[Array]]


class Probe:
    def __init__(
        self,
        models: tuple[LiveModel, LiveModel],
        runs: tuple[Run, ...],
        flow: Dataflow,
        mapped: Mapped,
        goldens: list[Slot],
        arrays: Mapping[str, Array],
    ) -> None:
        self._target, self._run, self._flow, self._mapped = models[0], runs[0], flow, mapped
        self._mapped_values = {slot: values.copy() for slot, values in mapped.values.items()}
        self._weights = _ProbeWeights(mapped.theirs, arrays)
        self._golden: Boundaries = {}
        self._measured: dict[Hashable, Distances] = {}
        dtypes = {model.dtype_of(tensor) for model in models for tensor in model.parameters()}
        self._rounding = max([_FINEST, *(_ROUNDINGS * roundoff(dtype) for dtype in dtypes if is_float(dtype))]) ** 2 / 2
        self._sites = {slot.name: flow.uses[slot].site for slot in goldens if slot in flow.uses}
        weights = ((slot, self._weights[slot.name]) for slot in mapped.theirs if self._weights.is_random(slot.name))
        observe(models[1], runs[1], _AtBoundaries(models[1], {"", *self._sites.values()}, self._keep), False, weights)

    def measure(self, proposal: Proposal) -> Distances:
        key = frozenset(proposal.recipes.items())
        if key not in self._measured:
            self._measured[key] = self._measure(proposal)
        return self._measured[key]

    def _keep(self, place: tuple[str, int, str], arrays: list[Array]) -> None:
        self._golden[place] = [values.copy() for values in arrays]

    def _measure(self, proposal: Proposal) -> Distances:
        uses, sites, distances = self._flow.uses, self._sites, Distances()
        partners: dict[str, set[str]] = defaultdict(set, {"": {""}})
        for slot, recipe in (proposal.recipes | self._mapped.recipes).items():
            if slot in uses:
                partners[uses[slot].site].update(sites[name] for name in recipe.golden if name in sites)

        def compare(place: tuple[str, int, str], arrays: list[Array]) -> Array | None:
            goldens = [kept for site in sorted(partners[place[0]]) for kept in self._golden.get((site, *place[1:]), ())]
            nearest = [self._nearest(values, goldens) for values in arrays]
            for number, found in enumerate(nearest):
                if found is not None:
                    distances[place, number] = found[0]
            return nearest[0][1] if nearest and nearest[0] is not None and nearest[0][0].value < _RELATED else None

        recipes = proposal.recipes.items()
        weights = [(slot, recipe.values(self._weights).reshape(slot.shape)) for slot, recipe in recipes]
        observer = _AtBoundaries(self._target, set(partners), compare)
        observe(self._target, self._run, observer, False, [*weights, *self._mapped_values.items()])
        return distances

    def _nearest(self, values: Array, goldens: list[Array]) -> tuple[Distance, Array] | None:
        fitting = (golden for golden in goldens if golden.size == values.size)
        laid_out = (arranged(golden, best_layout(values, golden)[1], values.shape) for golden in fitting)
        found = ((Distance(self._distance(values, golden), values.size), golden) for golden in laid_out)
        return min(found, key=lambda pair: pair[0], default=None)

    def _distance(self, values: Array, golden: Array) -> float:
        ours, theirs = (np.nan_to_num(side.astype(np.float64).ravel(), posinf=0, neginf=0) for side in (values, golden))
        if values.size < _FEWEST:
            return float(np.linalg.norm(ours - theirs) > _FINEST * np.linalg.norm(theirs))
        norms = float(np.linalg.norm(ours) * np.linalg.norm(theirs))
        distance = 1 - float(ours @ theirs) / norms if norms else float(ours.any() or theirs.any())
        return distance if distance > self._rounding else 0.0


class _ProbeWeights(Mapping[str, Array]):
    """Random values for the golden parameters that are being paired, and the real ones for all else."""

    def __init__(self, theirs: list[Slot], arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays
        first = {id(slot.tensor): slot for slot in reversed(theirs)}
        trained = (slot for slot in theirs if slot.is_float and not slot.weight.is_buffer)
        self._random = {slot.name: first[id(slot.tensor)] for slot in trained}
        self._noise = np.random.default_rng(0).standard_normal(2 * _NOISE, np.float32)

    def is_random(self, name: str) -> bool:
        return name in self._random

    def __getitem__(self, name: str) -> Array:
        if name not in self._random:
            return self._arrays[name]
        slot = self._random[name]
        size, start = math.prod(slot.shape), zlib.crc32(slot.name.encode()) % _NOISE
        noise = np.resize(self._noise[start : start + min(size, _NOISE)], slot.shape)
        if len(slot.axes) < 2:
            return 0.3 * noise if slot.label == "bias" else 1 + 0.3 * noise
        if slot.kind == "embedding":
            return noise
        inputs = math.sqrt(size) if slot.output_axis is None else size / slot.shape[slot.output_axis]
        return noise / np.float32(math.sqrt(inputs or 1))

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


class _AtBoundaries(PassiveObserver):
    """Hands `visit` the floating inputs and outputs of some modules. It may return another first input."""

    def __init__(
        self, model: LiveModel, paths: set[str], visit: Callable[[tuple[str, int, str], list[Array]], Array | None]
    ) -> None:
        self._model, self._paths, self._visit = model, paths, visit
        self._calls: Counter[str] = Counter()

    def call_module(self, module: Any, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        model, kind, path = self._model, self._model.hooks.tensors.type, self._model.paths.get(id(module))
        if path is None or path not in self._paths or self._calls[path] == _MOST_CALLS:
            return func(*args, **kwargs)
        self._calls[path] += 1
        number = self._calls[path]
        given = self._floats(nested.argument_tensors(args, kwargs, kind))
        golden = self._visit((path, number, "input"), [values for _, values in given])
        if golden is not None and path:
            first, values = given[0]
            new = model.experiments.tensor(cast(golden, values.dtype.name), first)
            args, kwargs = nested.map_arguments(args, kwargs, kind, lambda _, old: new if old is first else old)
        output = func(*args, **kwargs)
        made = self._floats(nested.output_tensors(output, kind))
        self._visit((path, number, "output"), [values for _, values in made])
        return output

    def _floats(self, tensors: Mapping[str, Any]) -> list[tuple[Any, Array]]:
        arrays = ((tensor, self._model.read(tensor)) for tensor in tensors.values())
        return [(tensor, a) for tensor, a in arrays if a is not None and a.size and is_float(a.dtype.name)]
