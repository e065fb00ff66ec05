"""Which of MindTorch's calls are recorded, under PyTorch's names."""

import sys
from collections.abc import Iterator
from typing import Any

import msadapter

from msprobe_mindspore.apis import MindSporeFunction, public_functions, tensor_methods
from msprobe_mindspore.collectives import collectives_of
from msprobe_mindspore.patches import PatchSet

_NAMESPACES = {"msadapter": "Torch", "msadapter.nn.functional": "Functional", "torch_npu": "NPU"}
# The functions beside the ops in `torch` configure it, save and load, or decorate other functions.
_OP_MODULES = ("msadapter.ops", "msadapter.linalg", "msadapter.nn.functional", "mindspore.", "torch_npu")
_OPS_AT_THE_TOP = ("tensor", "relu_", "_fused_adamw_")
_NOT_OPS = ("use_pyboost", "on_orange_pi", "numel", "equal", "result_type", "promote_types", "can_cast", "namedtuple")


def add_functions(patches: PatchSet) -> None:
    """Patches that exist already are kept; a part of `torch` that was imported since gets its own."""
    for module, name, report in _functions():
        # `torch.nn.functional` is a proxy that remembers what it has once read from `msadapter.nn.functional`.
        for alias in {module, module.replace("msadapter", "torch", 1)} & sys.modules.keys():
            patches.add(sys.modules[alias], name, report)
    for name, method in tensor_methods():
        if name not in _NOT_OPS:
            patches.add(msadapter.Tensor, name, MindSporeFunction("Tensor", name, method))


def _functions() -> Iterator[tuple[str, str, Any]]:
    for module, prefix in _NAMESPACES.items():
        if module in sys.modules:
            namespace = sys.modules[module]
            extra = [(name, vars(namespace)[name]) for name in _OPS_AT_THE_TOP if name in vars(namespace)]
            ops = [(name, op) for name, op in public_functions(namespace) if op.__module__.startswith(_OP_MODULES)]
            yield from (
                (module, name, MindSporeFunction(prefix, name, op)) for name, op in ops + extra if name not in _NOT_OPS
            )
    for module in ("msadapter.distributed", "msadapter.distributed.distributed_c10d"):
        for name, report in collectives_of(sys.modules.get(module), "Distributed", _group_ranks):
            yield module, name, report


def _group_ranks(group: Any) -> list[int]:
    return msadapter.distributed.get_process_group_ranks(group or msadapter.distributed.group.WORLD)
