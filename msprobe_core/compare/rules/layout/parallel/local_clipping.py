"""`local_clipping`: each rank clips by the norm of its own gradients, which leaves all ranks with the same norm."""

import math

import numpy as np

from msprobe_core.compare.align.structure.outline import Outline
from msprobe_core.compare.align.structure.pieces import Piece
from msprobe_core.compare.rules.layout.blamed import EXPLAINED, Blamed, LayoutReason

_EQUAL = 1e-3  # of norms that were clipped to one limit; unclipped ones differ by percents


def local_clipping(blamed: Blamed) -> LayoutReason | None:
    outlines = blamed.run.outlines
    if not blamed.is_weight_gradient or len(outlines) < 2:
        return None
    whole = math.hypot(*(gradient.expected.norm for gradient in blamed.gradients()))
    own = [math.hypot(*(weight["gradients"].tensor.norm or 0 for weight in _weights(outline))) for outline in outlines]
    merged = math.hypot(*(gradient.actual.norm for gradient in blamed.gradients()))
    if _all_equal(own) and merged > (1 + 10 * _EQUAL) * own[0] and whole <= (1 + 10 * _EQUAL) * merged:
        where = "its own part of the model"
    elif len(own := _norms_before_reduction(outlines)) > 1 and _all_equal(own):
        where = "its own gradients, before they are reduced"
    else:
        return None
    message = (
        f"each rank clips to a norm of {own[0]:.3g} over {where}: the whole gradient has a norm of {merged:.3g}, and"
        f" should have {whole:.3g}"
    )
    return LayoutReason(
        "local_clipping", message, {"local_norm": own[0], "norm": merged, "right_norm": whole}, is_general=True
    )


def _weights(outline: Outline) -> list[dict[str, Piece]]:
    return [weight for update in outline.updates for weight in update.weights.values() if "gradients" in weight]


def _all_equal(norms: list[float]) -> bool:
    return 0 < max(norms) <= (1 + _EQUAL) * min(norms)


def _norms_before_reduction(outlines: list[Outline]) -> list[float]:
    """If the reduced gradient is a mean of the ranks' own with unequal factors, the norms that those give them."""
    name, reduced = max(
        (
            (name, weight["gradients"])
            for update in outlines[0].updates
            for name, weight in update.weights.items()
            if "gradients" in weight
        ),
        key=lambda item: item[1].size,
        default=("", None),
    )
    own = [outline.contributions.get(name, []) for outline in outlines]
    if reduced is None or any(len(pieces) != 1 or pieces[0].shape != reduced.shape for pieces in own):
        return []
    wanted, *given = (
        piece.rows(range(piece.row_axes)).features.ravel() for piece in (reduced, *(pieces[0] for pieces in own))
    )
    factors = np.linalg.lstsq(np.column_stack(given), wanted, rcond=None)[0]
    if np.ptp(factors) <= _EQUAL * factors.max() or np.linalg.norm(
        np.column_stack(given) @ factors - wanted
    ) > EXPLAINED * np.linalg.norm(wanted):
        return []
    norms = (
        math.hypot(*(pieces[0].tensor.norm or 0 for pieces in outline.contributions.values())) for outline in outlines
    )
    return [float(norm * factor * len(outlines)) for norm, factor in zip(norms, factors)]
