"""Recording and monitoring MindSpore and MindTorch."""

from msprobe_core.errors import needs_backend

with needs_backend("msprobe-mindspore", "msprobe_mindspore", "mindspore"):
    from msprobe_mindspore.api import *  # noqa: F403
    from msprobe_mindspore.monitor import TrainerMon as TrainerMon
