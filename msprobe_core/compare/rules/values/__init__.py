"""What the two tensors show. Each of these rules may count on both being there."""

from msprobe_core.compare.rules.values.cast import cast
from msprobe_core.compare.rules.values.constant_factor import constant_factor
from msprobe_core.compare.rules.values.constant_offset import constant_offset
from msprobe_core.compare.rules.values.directed_error import directed_error
from msprobe_core.compare.rules.values.few_rows import few_rows
from msprobe_core.compare.rules.values.integers import integers
from msprobe_core.compare.rules.values.mask import mask
from msprobe_core.compare.rules.values.nonfinite import nonfinite
from msprobe_core.compare.rules.values.order import order
from msprobe_core.compare.rules.values.scalar import scalar
from msprobe_core.compare.rules.values.shape import shape
from msprobe_core.compare.rules.values.zeros import zeros

RULES = (
    shape,
    mask,
    nonfinite,
    zeros,
    order,
    scalar,
    integers,
    constant_offset,
    constant_factor,
    cast,
    few_rows,
    directed_error,
)
