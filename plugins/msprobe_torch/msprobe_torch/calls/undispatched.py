"""The collectives that may not hand their calls to a function mode: all in PyTorch 2.6, most before 2.12, torch_npu's.

They are watched in the same way on every release, so that the tests of one cover the others.
"""

import gc
import inspect
import sys
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

from msprobe_core.record.backend import Api
from msprobe_core.record.calls.arguments import signature_of

C10D, NPU_C10D = "torch.distributed.distributed_c10d", "torch_npu.distributed.distributed_c10d"
_COLLECTIVES = {
    C10D: (
        *("send", "recv", "isend", "irecv", "broadcast", "reduce", "scatter", "gather", "reduce_scatter"),
        *("all_reduce", "all_gather", "all_to_all", "all_to_all_single"),
        *("all_gather_into_tensor", "_all_gather_base", "reduce_scatter_tensor", "_reduce_scatter_base"),
        *("all_reduce_coalesced", "all_gather_coalesced"),
    ),
    NPU_C10D: ("gather", "_gather", "_all_gather_into_tensor_uneven", "_reduce_scatter_tensor_uneven"),
}


def undispatched_collectives() -> list[tuple[FunctionType, Api]]:
    return [found for name in _COLLECTIVES if name in sys.modules for found in _undispatched_in(sys.modules[name])]


def npu_batch_functions() -> list[FunctionType]:
    """torch_npu's `batch_isend_irecv`, which takes the place of PyTorch's."""
    module = sys.modules.get(NPU_C10D)
    return [] if module is None else _defined_in(module, ("batch_isend_irecv", "_batch_isend_irecv"))


@cache
def _undispatched_in(module: ModuleType) -> list[tuple[FunctionType, Api]]:
    return [
        (function, Api("Distributed", _public_name(function), *signature_of(function)))
        for function in _defined_in(module, _COLLECTIVES[module.__name__])
    ]


def _public_name(function: FunctionType) -> str:
    """torch_npu publishes its `_gather` as `gather`."""
    is_npu = function.__module__ == NPU_C10D
    return function.__name__.removeprefix("_") if is_npu else function.__name__


@cache
def _defined_in(module: ModuleType, names: tuple[str, ...]) -> list[FunctionType]:
    """The module's own functions of these names, without their decorators."""
    namespace = vars(module)

    def is_own(value: Any) -> bool:
        return type(value) is FunctionType and value.__globals__ is namespace and value.__code__.co_name in names

    candidates = [inspect.unwrap(namespace[name]) for name in names if name in namespace]
    if not all(map(is_own, candidates)):
        # A library has replaced one, as torch_npu does `gather`. The program may have imported the original before.
        candidates += gc.get_referrers(namespace)
    return list(dict.fromkeys(filter(is_own, candidates)))
