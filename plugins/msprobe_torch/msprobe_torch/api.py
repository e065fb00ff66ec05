"""What `msprobe.pytorch` exports for recording."""

from msprobe_torch.debugger import AclGraphDumper, PrecisionDebugger, module_dump, module_dump_end
from msprobe_torch.random_log import random_save
from msprobe_torch.seeding import seed_all

__all__ = ["AclGraphDumper", "PrecisionDebugger", "module_dump", "module_dump_end", "random_save", "seed_all"]
