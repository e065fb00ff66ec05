"""`other_loss`: the last layer's gradients differ, and so does the gradient that it is given.

Of the logits' gradient a dump has only each row's norm and sum, so most of its error shows one layer later.
"""

from msprobe_core.compare.align.structure.outline import is_output
from msprobe_core.compare.rules.layout.blamed import Blamed, LayoutReason

_GAIN = 30.0  # on the error of the outputs, which the exponential of a loss magnifies


def other_loss(blamed: Blamed) -> LayoutReason | None:
    merger, module = blamed.merger, blamed.merged.module
    first = next((merged for merged in merger.merged.values() if merged.is_gradient), None)
    if not blamed.merged.is_gradient or module is None or first is None or first.module is None:
        return None
    builder = merger.builders[0]
    is_last = any(given.norm == first.tensors[0].norm for given in builder.gradients[module].values())
    if not (is_last and is_output(first.place)):
        return None
    output = merger.merged[builder.tensors[first.module][first.place].origin]
    if first.pair.error <= _GAIN * max(output.pair.error, blamed.roundoff):
        return None
    message = "the outputs agree, and the gradient that the loss sends back does not: look at the loss and its labels"
    return LayoutReason("other_loss", message, is_general=True, shown_by=first)
