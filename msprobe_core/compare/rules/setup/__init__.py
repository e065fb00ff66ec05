"""What differs before anything is computed. Such a reason is complete by itself."""

from msprobe_core.compare.rules.setup.accumulated_gradient import accumulated_gradient
from msprobe_core.compare.rules.setup.borrowed_weight import borrowed_weight
from msprobe_core.compare.rules.setup.cut_gradient import cut_gradient
from msprobe_core.compare.rules.setup.ill_conditioned import ill_conditioned
from msprobe_core.compare.rules.setup.input_data import input_data
from msprobe_core.compare.rules.setup.lost_share import lost_share
from msprobe_core.compare.rules.setup.missing_operand import missing_operand
from msprobe_core.compare.rules.setup.objection import objection
from msprobe_core.compare.rules.setup.overwritten_gradient import overwritten_gradient
from msprobe_core.compare.rules.setup.quantiser import quantiser
from msprobe_core.compare.rules.setup.random_numbers import random_numbers
from msprobe_core.compare.rules.setup.recomputation import recomputation
from msprobe_core.compare.rules.setup.removed_dropout import removed_dropout
from msprobe_core.compare.rules.setup.rewritten_call import rewritten_call
from msprobe_core.compare.rules.setup.rounded_angles import rounded_angles
from msprobe_core.compare.rules.setup.setting import setting
from msprobe_core.compare.rules.setup.shared_weight import shared_weight
from msprobe_core.compare.rules.setup.weight import weight
from msprobe_core.compare.rules.setup.wrong_argument import wrong_argument

RULES = (
    removed_dropout,
    quantiser,
    objection,
    rewritten_call,
    accumulated_gradient,
    recomputation,
    cut_gradient,
    overwritten_gradient,
    weight,
    borrowed_weight,
    rounded_angles,
    wrong_argument,
    setting,
    missing_operand,
    random_numbers,
    ill_conditioned,
    lost_share,
    shared_weight,
    input_data,
)
