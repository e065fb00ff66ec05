"""A table of cosines and sines is off because its angles went through a low precision."""

import math

from msprobe_core.compare.locate.site import Site
from msprobe_core.compare.predict.angle_tables import angle_tables
from msprobe_core.compare.rules.case import Case, Reason
from msprobe_core.numerics.dtypes import roundoff


def rounded_angles(case: Case) -> Reason | None:
    owner = angle_tables(case.graph).get(case.value)
    if owner is None:
        return None
    inside = [
        leaf for child in owner.children for leaf in child.tensors("output") if (leaf.statistics[0] or 0) > math.pi
    ]
    coarsest = max((*owner.tensors("buffers"), *inside), key=lambda leaf: roundoff(leaf.dtype))
    if roundoff(coarsest.dtype) <= roundoff("float32"):
        return None
    message = f"angles are rounded to {coarsest.dtype} before their sine and cosine are taken"
    return Reason(message, {"dtype": coarsest.dtype, "row": coarsest.row}, Site.of(owner))
