"""`same_data`: ranks that hold the same weights were given the same batches, and the rest of the data is missing."""

from msprobe_core.compare.align.merge.merger import Merger
from msprobe_core.compare.rules.layout.blamed import Reason
from msprobe_core.compare.verdict import RunLayout


def same_data(merger: Merger, layout: RunLayout) -> tuple[int, Reason] | None:
    """The first rank that repeats the work of another. No tensor differs, so this rule blames by itself."""
    tokens = merger.tokens
    shards = max(layout.tensor_parallel, layout.expert_parallel)
    spare = [rank for rank, place in merger.runs[0].coordinates.items() if place.tensor >= shards]
    missing = tokens.golden.leftovers.missing
    if not spare or not missing or tokens.target.leftovers.missing:
        return None
    message = (
        f"this rank is given the same data as another with the same weights, and no rank gets the golden run's other"
        f" {missing:,} {tokens.unit}s: look at the sampler and its rank"
    )
    return spare[0], Reason("same_data", message, {"missing": missing})
