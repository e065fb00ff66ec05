"""`padding_attended`: the values depart in the sequences that are padded, and only in those."""

import numpy as np

from msprobe_core.compare.rules.layout.blamed import Blamed, LayoutReason


def padding_attended(blamed: Blamed) -> LayoutReason | None:
    arrangement, tokens = blamed.arrangement, blamed.merger.tokens
    padded, departing = arrangement.is_padded, blamed.departing_tokens
    if not blamed.departs_only_at(padded):
        return None
    sequences = np.unique(tokens.sequence[departing])
    late = tokens.position >= tokens.position[departing].min()
    if 2 * len(sequences) <= len(np.unique(tokens.sequence[padded])):
        return None
    if blamed.spares(~padded & late):
        evidence = "and not in those without"
    elif arrangement.is_unmasked[departing].all():
        evidence = "and no mask of the model's inputs covers it"
    else:
        return None
    message = f"padding is attended to: the values differ in {len(sequences):,} sequences with padding, {evidence}"
    return LayoutReason(
        "padding_attended", message.replace(" 1 sequences", " 1 sequence"), {"sequences": len(sequences)}
    )
