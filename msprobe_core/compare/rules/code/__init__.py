"""Where in the code the difference arises."""

from msprobe_core.compare.rules.code.changed_gradient import changed_gradient
from msprobe_core.compare.rules.code.communication import communication
from msprobe_core.compare.rules.code.kept_tensor import kept_tensor
from msprobe_core.compare.rules.code.other_ops import other_ops
from msprobe_core.compare.rules.code.own_code import own_code
from msprobe_core.compare.rules.code.same_op import same_op
from msprobe_core.compare.rules.code.untransposed_weight import untransposed_weight
from msprobe_core.compare.rules.code.unused_value import unused_value
from msprobe_core.compare.rules.code.wiring import wiring

RULES = (
    untransposed_weight,
    communication,
    same_op,
    unused_value,
    other_ops,
    wiring,
    kept_tensor,
    changed_gradient,
    own_code,
)
