"""What a family of ops is given, and what it answers. Both are plain numbers."""

import math
from collections.abc import Callable, Sequence

from msgspec import Struct

from msprobe_core.compare.pair.estimate import unmasked_norm
from msprobe_core.compare.predict.constants import SIZES_PREDICT
from msprobe_core.dump.records import Leaf


class Operand(Struct, frozen=True, gc=False):
    """A float tensor that an op takes or gives. Errors are relative to its norm."""

    shape: tuple[int, ...]
    rms: float
    mean: float = 0.0
    error: float = 0.0
    row_error: float = 0.0
    """That of a typical row. One large element can hide it in `error`."""
    worst_row: float = 0.0
    bias: float = 0.0
    """The part of `error` that has a direction: a common factor or offset."""
    name: str = ""
    crest: float = 1.0
    """Its largest magnitude over its root mean square."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def share_of_worst_row(self) -> float:
        """The error that its worst row alone gives it if all rows are of one size, as after a norm."""
        return self.worst_row / math.sqrt(math.prod(self.shape[:-1]) or 1)


class Operation(Struct, frozen=True, gc=False):
    op: str
    """Its canonical name."""
    operands: Sequence[Operand]
    result: Operand
    """Its errors are not given, since they are what is judged."""


class Prediction(Struct, frozen=True, gc=False):
    error: float | None = None
    """The error that the operands' errors give the result. None where only a wide, general gain is known."""
    magnification: float = 1.0
    """How much larger than usual the op's terms are beside its result. Its own rounding grows by this too."""
    is_elementwise: bool = False
    """Whether each element keeps its place, so that the errors going in and coming out are measured alike."""
    is_sum: bool = False
    """Whether the result's mean is the sum of the operands' means."""
    row_gain: float = 1.0
    """How much more than usual the error of a single row can grow."""


Family = Callable[[Operation], Prediction]


def rms(leaf: Leaf) -> float:
    return unmasked_norm(leaf) / math.sqrt(leaf.size or 1)


def crest(leaf: Leaf, size: float) -> float:
    """`size` is its root mean square."""
    return max(1.0, leaf.peak / (size or 1.0))


def excess(natural: float, actual: float) -> float:
    """How far a value falls short of its natural size, beyond what sizes can predict."""
    if not actual:
        return 1e12 if natural else 1.0
    return max(1.0, natural / SIZES_PREDICT / actual)
