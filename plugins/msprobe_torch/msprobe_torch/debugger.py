"""The debugger for PyTorch."""

from typing import Any

from msprobe_core.errors import MsprobeError
from msprobe_core.record.debugger import Debugger


class PrecisionDebugger(Debugger):
    framework = "pytorch"


class AclGraphDumper:
    """What vllm-ascend asks for unless its graphs are off."""

    def __init__(self, config_path: Any = None) -> None:
        raise MsprobeError(
            "msprobe cannot record inside a captured graph, whose replay runs no Python. Run eagerly: start vLLM with"
            " --enforce-eager (or enforce_eager=True), and it records through PrecisionDebugger."
        )


module_dump = PrecisionDebugger.module_dump
module_dump_end = PrecisionDebugger.module_dump_end
