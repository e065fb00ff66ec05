"""How one of the target's weights is made from golden ones."""

from collections.abc import Iterator, Mapping
from typing import Annotated

import msgspec
import numpy as np

from msprobe_core.errors import MsprobeError, did_you_mean
from msprobe_core.experiment.models import LiveModel
from msprobe_core.experiment.weights.slots import Slot
from msprobe_core.numerics.dtypes import Array

Positive = Annotated[int, msgspec.Meta(ge=1)]


class Recipe(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Its fields are the keys of an entry in a mapping, which docs/experiments.md describes."""

    golden: tuple[str, ...]
    """Several are joined."""
    split: tuple[Positive, ...] = ()
    """The sizes of the parts that the golden weight holds."""
    part: int = 0
    groups: Positive = 1
    """A fused weight is this many runs, each with its share of every part: one for each head or query group."""
    axis: int = 0
    """Of the golden weights, along which they are joined or split."""
    transpose: bool = False
    regroup: Positive | None = None
    """With `split`: all parts are taken, and joined again in this many runs."""
    shape: tuple[Positive, ...] | None = None
    """What the result is reshaped to, last."""

    def values(self, arrays: Mapping[str, Array]) -> Array:
        if self.regroup and not self.split:
            raise ValueError("`regroup` needs `split`")
        parts = [arrays[name] for name in self.golden]
        array = parts[0]
        if len(parts) > 1 or self.split:
            parts = [np.moveaxis(part, self.axis, 0) for part in parts]
            runs = np.concatenate([part.reshape(self.groups, -1, *part.shape[1:]) for part in parts], axis=1)
            if self.split and self.regroup:
                parts = [self._part_of(runs, part) for part in range(len(self.split))]
                runs = np.concatenate([part.reshape(self.regroup, -1, *part.shape[2:]) for part in parts], axis=1)
            elif self.split:
                runs = self._part_of(runs, self.part)
            array = np.moveaxis(runs.reshape(-1, *runs.shape[2:]), 0, self.axis)
        array = array.squeeze().T if self.transpose else array
        return array if self.shape is None else array.reshape(self.shape)

    def _part_of(self, runs: Array, part: int) -> Array:
        if sum(self.split) != self.groups * runs.shape[1]:
            raise ValueError(f"`split` must add up to {self.groups * runs.shape[1]}")
        if any(size % self.groups for size in self.split):
            raise ValueError("`groups` must divide each size of `split`")
        if not 0 <= part < len(self.split):
            raise ValueError(f"`part` must be from 0 to {len(self.split) - 1}")
        start = sum(self.split[:part])
        return runs[:, start // self.groups : (start + self.split[part]) // self.groups]


class GoldenArrays(Mapping[str, Array]):
    """The golden weights by name, read when they are asked for."""

    def __init__(self, golden: LiveModel, slots: list[Slot]) -> None:
        self._golden, self._tensors = golden, {slot.name: slot.tensor for slot in slots}

    def __getitem__(self, name: str) -> Array:
        if name not in self._tensors:
            raise MsprobeError(f"The golden model has no weight {name!r}.{did_you_mean(name, self._tensors)}")
        values = self._golden.read(self._tensors[name])
        if values is None:
            raise MsprobeError(f"The golden weight {name} has no values. Load the model onto a device first.")
        return values

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def plain_recipe(slot: Slot, other: Slot) -> Recipe:
    """For two weights of one form. A square matrix is turned if the two classes are known to store it differently."""
    if slot.is_square:
        return Recipe((other.name,), transpose=(slot.output_axis == 1) != (other.output_axis == 1))
    return Recipe((other.name,), transpose=slot.axes != other.axes)
