"""What is wrong in an attention. Every rule is asked, since a first port often has several faults in one."""

from msprobe_core.compare.rules.attention.bias import attention_bias
from msprobe_core.compare.rules.attention.heads import attention_heads
from msprobe_core.compare.rules.attention.mask import attention_mask
from msprobe_core.compare.rules.attention.rotation import attention_rotation
from msprobe_core.compare.rules.attention.scores import attention_axis, attention_cap, attention_scale

RULES = (
    attention_heads,
    attention_rotation,
    attention_scale,
    attention_cap,
    attention_bias,
    attention_mask,
    attention_axis,
)
