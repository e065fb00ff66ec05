"""What is found of each weight."""

from typing import NamedTuple

from msprobe_core.checkpoint.relations import FAULTS, Relation
from msprobe_core.checkpoint.weights import StoredWeight

Weights = dict[str, StoredWeight]


class FusedRun(NamedTuple):
    """Neighbouring slices of a fused weight that come from one part. `part` is empty if they are in none."""

    part: str
    is_transposed: bool
    length: int


class Fusion(NamedTuple):
    whole: str
    is_target: bool
    """Whether the whole is the target's, and the parts are golden."""
    axis: int
    runs: tuple[FusedRun, ...]

    @property
    def parts(self) -> list[str]:
        return list(dict.fromkeys(run.part for run in self.runs if run.part))


class WeightFinding(NamedTuple):
    """A name is empty on the side that lacks the weight. The parts of a fused weight are joined by ` + `."""

    target: str
    golden: str
    relation: Relation
    fusion: Fusion | None = None

    @property
    def is_fault(self) -> bool:
        return self.relation.status in FAULTS

    def links(self) -> list[tuple[str, str]]:
        """Each target name with a golden name whose values it holds."""
        if self.fusion is None:
            return [(self.target, self.golden)]
        whole = self.fusion.whole
        return [(whole, part) if self.fusion.is_target else (part, whole) for part in self.fusion.parts]
