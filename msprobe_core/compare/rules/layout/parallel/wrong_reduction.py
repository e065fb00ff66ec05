"""A value is a multiple of the right one, by the number of ranks or batches that it is reduced over.

`doubled_reduction`: what all ranks of a tensor-parallel group hold is added up again.
`sum_for_mean` and `mean_for_sum`: a division by the number of parts is missing, or is made once too often.
"""

from collections.abc import Iterator

from msprobe_core.compare.rules.layout.blamed import Blamed, LayoutReason, holds_for_most
from msprobe_core.compare.rules.layout.parallel.bias_on_every_rank import bias_of


def wrong_reduction(blamed: Blamed) -> LayoutReason | None:
    if blamed.is_weight:
        return None
    for rule, factor, why in _candidates(blamed):
        if _is_scaled(blamed, factor):
            is_general = holds_for_most(blamed, lambda other: _is_scaled(other, factor))  # noqa: B023
            what = "the weights' gradients are" if is_general else f"{blamed.label} is"
            return LayoutReason(
                rule,
                f"{what} {factor:.3g} times too large: {why}"
                if factor > 1
                else f"{what} {1 / factor:.3g} times too small: {why}",
                {"factor": factor},
                is_general=is_general,
            )
    return None


def _candidates(blamed: Blamed) -> Iterator[tuple[str, float, str]]:
    layout = blamed.layout
    replicas = layout.data_parallel * layout.context_parallel
    parts = {f"{replicas} ranks": replicas, f"{layout.batches} micro-batches": layout.batches}
    parts[" and ".join(parts)] = replicas * layout.batches
    for name, count in parts.items():
        if blamed.is_weight_gradient and count > 1:
            yield "sum_for_mean", count, f"as if summed over the {name}, and not averaged"
            yield "mean_for_sum", 1 / count, f"as if divided by the {name} once too often"
    if (count := layout.tensor_parallel) > 1:
        yield "doubled_reduction", count, f"as if all-reduced again when the {count} ranks already held the total"
        yield "mean_for_sum", 1 / count, f"as if the {count} ranks' partial sums were averaged, and not added"


def _is_scaled(blamed: Blamed, factor: float) -> bool:
    """A bias that is added after the reduction keeps its size."""
    bias, scaled = bias_of(blamed), blamed.expected * factor
    return blamed.is_explained_by(scaled) or (bias is not None and blamed.is_explained_by(scaled + bias * (1 - factor)))
