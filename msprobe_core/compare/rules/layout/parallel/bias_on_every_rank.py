"""`bias_on_every_rank`: each rank adds the whole bias of a row-parallel layer before the reduction."""

from msprobe_core.compare.rules.layout.blamed import Blamed, LayoutReason
from msprobe_core.numerics.row_sketch import RowSketch


def bias_on_every_rank(blamed: Blamed) -> LayoutReason | None:
    count, bias = blamed.layout.tensor_parallel, bias_of(blamed)
    if count < 2 or bias is None or not blamed.is_explained_by(blamed.expected + bias * (count - 1)):
        return None
    message = f"its output holds the bias {count} times: each rank adds it before the all-reduce, and not once after"
    return LayoutReason("bias_on_every_rank", message, {"times": count})


def bias_of(blamed: Blamed) -> RowSketch | None:
    """The module's one weight that is as long as a row of its output."""
    module = blamed.module
    if module is None or blamed.label != "its output":
        return None
    pieces = [weight.pieces[0] for weight in module.weights.values()]
    fitting = [piece for piece in pieces if piece.shape == (blamed.actual.width,)]
    return fitting[0].rows() if len(fitting) == 1 else None
