"""Pair the gradients that no module boundary shows: those of the inputs, and of weights without a paired module."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from msprobe_core.dump.isolation import Boundary
from msprobe_core.dump.names import parse_name
from msprobe_core.experiment.models import LiveModel
from msprobe_core.experiment.results.seeds import Arrays
from msprobe_core.io.phrases import first_of
from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.isolation.arrays import relative_error

_SAME_WEIGHTS = 0.02  # five roundings of bfloat16


class GradientPair(NamedTuple):
    """One gradient of each model; or several, of weights that hold the same numbers in another division."""

    names: tuple[str, ...]
    golden_names: tuple[str, ...]
    is_vector: bool = False

    @property
    def label(self) -> str:
        return first_of(self.golden_names, 1)

    def in_golden(self) -> "GradientPair":
        return self._replace(names=self.golden_names)

    def error(self, ours: Arrays, theirs: Arrays) -> float:
        """A gradient that is absent is zero."""
        found = [ours[name] for name in self.names if name in ours]
        golden = [theirs[name] for name in self.golden_names if name in theirs]
        if not found or not golden:
            return float(any(values.any() for values in (*found, *golden)))
        if self.names == self.golden_names and len(self.names) == 1:
            return relative_error(found[0], golden[0]) if found[0].size == golden[0].size else 1.0
        size = max(sum(values.size for values in side) for side in (found, golden))
        return relative_error(_sorted(found, size), _sorted(golden, size))


def weight_names(boundary: Boundary) -> tuple[str, str]:
    """For the gradient of a weight: its name in the target and in the golden model."""

    def name(record: str, row: str) -> str:
        own = row.rpartition(".parameters_grad.")[2].partition(".")[2]
        return f"{parse_name(record).path}.{own}".lstrip(".")

    return name(boundary.record, boundary.row), name(boundary.golden_record, boundary.golden_row)


def first_names(model: LiveModel) -> dict[str, str]:
    """For each name of a parameter, the one under which a pass returns its gradient. Tied weights have several."""
    first = {id(tensor): name for name, tensor in model.named_parameters().items()}
    return {weight.name: first[id(weight.tensor)] for weight in model.weights() if not weight.is_buffer}


def other_parameters(model: LiveModel, names: Iterable[str]) -> set[str]:
    first = first_names(model)
    return set(first.values()) - set(map(first.get, names))


def pair_gradients(
    target: LiveModel, golden: LiveModel, wanted: tuple[Collection[str], Collection[str]], found: tuple[Arrays, Arrays]
) -> tuple[list[GradientPair], list[str]]:
    """Of the `wanted` parameters and the inputs. Also the names of the weights whose gradients have no counterpart."""
    inputs = [path for side, names in zip(found, wanted) for path in side if path not in names]
    pairs = [GradientPair((path,), (path,)) for path in dict.fromkeys(inputs)]
    if len(inputs) == sum(map(len, found)):
        return pairs, []
    ours, theirs = _weights(target, wanted[0]), _weights(golden, wanted[1])
    for name in [name for name in ours if name in theirs]:
        if ours[name].shape == theirs[name].shape and relative_error(ours[name], theirs[name]) < _SAME_WEIGHTS:
            pairs.append(GradientPair((name,), (name,), ours[name].ndim < 2))
            del ours[name], theirs[name]
    unpaired = []
    for is_vector in (False, True):
        every = [{name: w for name, w in side.items() if (w.ndim < 2) == is_vector} for side in (ours, theirs)]
        used = [{name: w for name, w in side.items() if _has(got, name)} for side, got in zip(every, found)]
        group = next((group for group in (every, used) if _hold_the_same(*group)), None)
        if group is None:
            unpaired += [*used[0], *used[1]]
        else:
            pairs.append(GradientPair(tuple(group[0]), tuple(group[1]), is_vector))
    return pairs, list(dict.fromkeys(unpaired))


def _weights(model: LiveModel, names: Collection[str]) -> Arrays:
    arrays = {name: model.read(tensor) for name, tensor in model.named_parameters().items() if name in names}
    return {name: values for name, values in arrays.items() if values is not None}


def _has(gradients: Arrays, name: str) -> bool:
    return name in gradients and bool(gradients[name].any())


def _hold_the_same(ours: Arrays, theirs: Arrays) -> bool:
    """As a fused projection and its three parts do, and a folded norm and the original do not."""
    sizes = [sum(values.size for values in side.values()) for side in (ours, theirs)]
    if not sizes[0] or sizes[0] != sizes[1]:
        return False
    return math.isclose(_norm(ours.values()), _norm(theirs.values()), rel_tol=_SAME_WEIGHTS)


def _norm(arrays: Iterable[Array]) -> float:
    return math.hypot(*(float(np.linalg.norm(np.abs(values).astype(np.float32).ravel())) for values in arrays))


def _sorted(arrays: list[Array], size: int) -> Array:
    """Sorting never moves two vectors farther apart, and undoes any rearrangement."""
    flat = np.concatenate([values.ravel().astype(np.promote_types(values.dtype, np.float32)) for values in arrays])
    return np.sort(np.pad(flat, (0, size - flat.size)))
