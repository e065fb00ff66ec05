"""What a rule of attention is given, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from msprobe_core.compare.attention.form import Attention
from msprobe_core.compare.attention.heads import Heads, heads_of
from msprobe_core.compare.attention.offsets import offsets, working_terms
from msprobe_core.dump.records import Call
from msprobe_core.numerics.dtypes import Array

_ROUNDINGS = 8.0
_LEAST_TOLERANCE = 1e-3  # float32 angles are this far off at a position of some thousands


class AttentionFault(NamedTuple):
    message: str
    call: Call
    """Where the target does it."""
    golden_call: Call
    evidence: Mapping[str, Any] = {}
    makers: Sequence[Call] = ()
    """The ops that made the mask or the table at fault, which may lie in another module."""


@dataclass(frozen=True)
class AttentionCase:
    """One attention in both runs."""

    ours: Attention
    theirs: Attention
    noise: float = 0.0
    """How far its tensors may be apart beyond rounding, as in a quantised run."""

    @property
    def roundoff(self) -> float:
        return max(self.ours.side.precision.roundoff, self.theirs.side.precision.roundoff)

    @property
    def tolerance(self) -> float:
        return max(_ROUNDINGS * self.roundoff, _LEAST_TOLERANCE, self.noise)

    @cached_property
    def heads(self) -> dict[str, tuple[Heads, Heads]]:
        """For those of `queries`, `keys` and `values` that both dumps hold."""
        found = {}
        for name in self.ours.operands:
            ours, theirs = (heads_of(own, own.operands[name], self.tolerance) for own in (self.ours, self.theirs))
            if ours and theirs:
                found[name] = ours, theirs
        return found

    @cached_property
    def offsets(self) -> tuple[Array, Array] | None:
        ours, theirs = (offsets(own, working_terms(own)) for own in (self.ours, self.theirs))
        if ours is None or theirs is None:
            return None
        is_comparable = all(own == other or 1 in (own, other) for own, other in zip(ours.shape, theirs.shape))
        return (ours, theirs) if is_comparable else None
