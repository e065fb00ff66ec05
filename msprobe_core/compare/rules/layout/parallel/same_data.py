"""`same_data`: ranks that hold the same weights were given the same batches, and the rest of the data is missing."""

from collections.abc import Hashable

from msprobe_core.compare.align.merge.merger import Merger
from msprobe_core.compare.rules.layout.blamed import LayoutReason


def same_data(merger: Merger) -> tuple[int, LayoutReason] | None:
    """The first rank that repeats the work of another. No tensor differs, so this rule blames by itself."""
    tokens = merger.tokens
    run = merger.runs[0]
    held: dict[int, list[Hashable]] = {rank: [place.replica] for rank, place in sorted(run.coordinates.items())}
    for weight in (weight for module in run.walk() for weight in module.weights.values()):
        for piece in weight.pieces:
            held[piece.rank].append(piece.content)
    first = {tuple(weights): rank for rank, weights in reversed(held.items())}
    spare = [(rank, twin) for rank, weights in held.items() if (twin := first[tuple(weights)]) != rank]
    missing = tokens.golden.leftovers.missing
    if not spare or not missing or tokens.target.leftovers.missing:
        return None
    rank, twin = spare[0]
    message = (
        f"this rank has the same weights and the same data as rank {twin}, and no rank gets the golden run's other"
        f" {missing:,} {tokens.unit}s: look at the sampler and its rank"
    )
    return rank, LayoutReason("same_data", message, {"missing": missing, "same_as_rank": twin})
