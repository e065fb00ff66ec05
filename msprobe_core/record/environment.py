"""What a dump's header says of the software that ran the model."""

import platform
import sys
from typing import Any

import msprobe_core
from msprobe_core.record.backend import HookManager

_LIBRARIES = """accelerate apex bitsandbytes deepspeed diffusers flash_attn liger_kernel lightning megatron.core mindcv
mindformers mindnlp mindone mindspeed numpy peft scipy sglang swift timm torchao torchaudio torchvision
transformer_engine transformers triton trl verl vllm vllm_ascend xformers""".split()


def describe_environment(hooks: HookManager) -> dict[str, Any]:
    """It imports nothing: a library that the program has not imported did not run the model."""
    versions = {name.partition(".")[0]: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {
        "msprobe": msprobe_core.__version__,
        "python": platform.python_version(),
        "machine": platform.machine(),
        **hooks.environment(),
        "libraries": {name: str(version) for name, version in versions.items() if isinstance(version, str)},
    }
