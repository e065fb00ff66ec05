"""What a backend provides so that a layer can show its weight."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from msprobe_core.numerics.dtypes import Array
from msprobe_core.quantisation.layers import Affine


class Convolution(NamedTuple):
    """The arrays of a convolution op."""

    given: Array
    affine: Affine
    output: Array


class Replica(ABC):
    """A copy of a layer, which can be run on other inputs without a trace in the program."""

    @abstractmethod
    def __call__(self, rows: Array) -> Array:
        """Its outputs for a matrix of inputs or a vector of ids: a row for each, in float32."""

    def convolution(self) -> tuple[Convolution, Array] | None:
        """The one convolution that it makes of the call's own input, and its output."""
        return None
