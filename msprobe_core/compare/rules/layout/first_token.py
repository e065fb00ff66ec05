"""The earliest token at which any layer departs. The layer to blame may show a fault only some tokens later."""

from typing import Any

import numpy as np

from msprobe_core.compare.rules.layout.blamed import Blamed
from msprobe_core.numerics.row_sketch import RESOLUTION

_STANDS_OUT = 10.0  # times the error of a typical row; the sketch of one row is off by a factor of 3 at worst


def first_token(blamed: Blamed) -> dict[str, Any]:
    """As evidence; empty unless the blamed tensor has a row for each token."""
    common, tokens = blamed.merger.tokens, blamed.merged.pair.tokens
    if tokens is None or common.unit != "token":
        return {}
    noise = max(blamed.noise, blamed.roundoff, RESOLUTION)
    departing = tokens[blamed.departing | (blamed.row_errors > _STANDS_OUT**2 * noise)]
    first = departing[common.position[departing].argmin()]
    for merged in blamed.merger.merged.values():
        if blamed.merged.is_gradient or merged.is_gradient or (tokens := merged.pair.tokens) is None:
            continue
        if (is_earlier := common.position[tokens] < common.position[first]).any():
            layer = blamed.at(merged)
            errors = layer.row_errors[is_earlier]
            departing = tokens[is_earlier][errors > _STANDS_OUT * max(np.median(errors), layer.roundoff, RESOLUTION)]
            first = min([first, *departing], key=common.position.__getitem__)
    return {"position": int(common.position[first]), "sequence": int(common.sequence[first])}
