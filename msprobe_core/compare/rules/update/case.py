"""What a rule on the update is given."""

from typing import NamedTuple

from msprobe_core.compare.blame.deviations import Deviation


class UpdateCase(NamedTuple):
    deviation: Deviation
    hints: list[str]
    """How the two training loops differ, which may explain a wrong update but does not prove one."""
    loss_scale: float = 1.0
    clipped_norms: tuple[float | None, float | None] = None, None
    """The norm of all gradients as each run's clipping saw it."""
    gap: tuple[int | None, int] | None = None
    """Where steps were left out: the compared step before them, if there is one, and the compared step after them."""

    @property
    def what(self) -> str:
        weight, count = self.deviation.weight, self.deviation.weights
        return (
            weight.label if count == 1 else f"{count} weights, such as {f'{weight.module}.{weight.label}'.lstrip('.')},"
        )
