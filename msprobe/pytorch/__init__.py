"""Recording, comparing and monitoring PyTorch, torch_npu and MindTorch."""

from typing import TYPE_CHECKING

from msprobe_core.errors import absent, needs_backend
from msprobe_core.record.detection import is_mindtorch
from msprobe_core.workflow.peer_interface import compare_distributed as compare_distributed

if TYPE_CHECKING:
    from msprobe_core.workflow.peer_interface import compare as compare
else:
    from msprobe.pytorch import compare as compare

if not TYPE_CHECKING and is_mindtorch():
    with needs_backend("msprobe-mindspore", "msprobe_mindspore"):
        from msprobe_mindspore.api import *  # noqa: F403
        from msprobe_mindspore.monitor import TrainerMon as TrainerMon
else:
    with needs_backend("msprobe-torch", "msprobe_torch", "torch"):
        from msprobe_torch.api import *  # noqa: F403
        from msprobe_torch.monitor import TrainerMon as TrainerMon

acl_save = absent("acl_save")
set_fx_dump_config, set_ge_dump_config = absent("set_fx_dump_config"), absent("set_ge_dump_config")
