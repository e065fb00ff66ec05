"""What goes wrong between the gradients and the next step's weights."""

from msprobe_core.compare.rules.update.case import UpdateCase as UpdateCase
from msprobe_core.compare.rules.update.loss_scale import loss_scale
from msprobe_core.compare.rules.update.not_optimised import not_optimised
from msprobe_core.compare.rules.update.optimizer_setting import optimizer_setting
from msprobe_core.compare.rules.update.optimizer_state import optimizer_state
from msprobe_core.compare.rules.update.other_code import other_code
from msprobe_core.compare.rules.update.pooled_gradient import pooled_gradient
from msprobe_core.compare.rules.update.received_gradient import received_gradient
from msprobe_core.compare.rules.update.unrecorded_steps import unrecorded_steps
from msprobe_core.compare.rules.update.weight_decay import weight_decay
from msprobe_core.compare.rules.update.weight_update import weight_update

RULES = (
    unrecorded_steps,
    optimizer_setting,
    not_optimised,
    loss_scale,
    pooled_gradient,
    received_gradient,
    optimizer_state,
    other_code,
    weight_decay,
    weight_update,
)
