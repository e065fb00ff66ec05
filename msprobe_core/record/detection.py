"""Tell which framework a program has imported, without importing one."""

import sys


def is_mindtorch() -> bool:
    """Whether `import torch` gives MindSpore's tensors. MindTorch reports PyTorch's version and device names."""
    tensor = getattr(sys.modules.get("mindspore"), "Tensor", None)
    return tensor is not None and any(
        getattr(sys.modules.get(name), "Tensor", None) is tensor for name in ("torch", "msadapter")
    )
