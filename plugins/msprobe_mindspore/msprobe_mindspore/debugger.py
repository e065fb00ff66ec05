"""The debugger for MindSpore and MindTorch."""

from typing import Any

from msprobe_core.record.debugger import Debugger
from msprobe_core.record.detection import is_mindtorch


class PrecisionDebugger(Debugger):
    """The debugger of `msprobe_core.record.debugger`. It records MindTorch where that has been imported."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        type(self).framework = "mindtorch" if is_mindtorch() else "mindspore"
        super().__init__(*args, **kwargs)
        config = self._session.config
        if config.level == "L2":  # whichever steps are selected, their graphs are compiled in the first
            self.hooks.kernel_dump(config, config.dump_path)


module_dump = PrecisionDebugger.module_dump
module_dump_end = PrecisionDebugger.module_dump_end
