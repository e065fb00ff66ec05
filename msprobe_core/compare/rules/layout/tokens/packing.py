"""`packing`: the values depart in the sequences that follow another in a packed row, from their first token on."""

from msprobe_core.compare.rules.layout.blamed import Blamed, LayoutReason


def packing(blamed: Blamed) -> LayoutReason | None:
    packed = blamed.arrangement.is_packed
    if not blamed.departs_only_at(packed) or blamed.merger.tokens.position[blamed.departing_tokens].min():
        return None
    message = (
        "packed sequences are not kept apart: the first of each row is right, and those after it differ from their"
        " first token on"
    )
    return LayoutReason("packing", message) if blamed.spares(~packed) else None
