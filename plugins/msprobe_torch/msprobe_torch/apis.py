"""The record name and the argument names of each function that a TorchFunctionMode reports."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from msprobe_core.record.backend import Api
from msprobe_core.record.modules import plain_settings

_VIEW_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag"}
# Calls that compute no tensor: they ask about one, convert it to Python, or manage its hooks and memory.
_QUERIES = frozenset(
    """size dim ndimension numel nelement stride storage_offset element_size data_ptr is_contiguous is_floating_point
    is_complex is_signed is_conj is_neg is_inference is_pinned is_shared is_set_to is_same_size is_nonzero
    is_coalesced get_device item tolist numpy untyped_storage storage register_hook register_post_accumulate_grad_hook
    retain_grad requires_grad_ record_stream share_memory_ backward grad result_type promote_types can_cast has_names
    dim_order device _is_view _set_grad_enabled __len__ __repr__ __format__ __hash__ __int__ __float__ __index__
    __complex__ __array__ __array_wrap__ __deepcopy__ __reduce_ex__ __setstate__ __dir__ __contains__ __dlpack__
    __dlpack_device__ __set__ __delete__""".split()
)


def identify(func: Callable[..., Any]) -> Api | None:
    """None for a function that is not recorded."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        return Api("Tensor", name, ("input",)) if name in _VIEW_PROPERTIES else None
    if not name or name in _QUERIES:
        return None
    if isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        packet = getattr(func, "overloadpacket", func)
        namespace, _, name = packet._qualified_op_name.partition("::")
        if namespace == "profiler":
            return None
        return Api({"aten": "Aten", "npu": "NPU"}.get(namespace, namespace), name, *_from_schema(packet))
    arguments = _from_signature(func) if inspect.isfunction(func) else _from_schema(getattr(torch.ops.aten, name, None))
    return Api(_prefix(func, name), name, *arguments)


def _prefix(func: Callable[..., Any], name: str) -> str:
    if getattr(torch.Tensor, name, None) is func or getattr(func, "__qualname__", "").startswith("Tensor"):
        return "Tensor"
    if getattr(torch.nn.functional, name, None) is func or getattr(func, "__module__", "") == "torch.nn.functional":
        return "Functional"
    return "Torch"


def _from_signature(func: Callable[..., Any]) -> tuple[tuple[str, ...], dict[str, Any]]:
    parameters = inspect.signature(func).parameters.values()
    names = tuple("input" if p.name == "self" else p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
    return names, plain_settings({p.name: p.default for p in parameters})


def _from_schema(packet: Any) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The names and defaults on which all of an op's overloads agree."""
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return (), {}
    schemas = [getattr(packet, overload)._schema for overload in packet.overloads()]
    overloads = [s.arguments for s in schemas if "Tensor" in str(s) and not any(a.is_out for a in s.arguments)]
    positional = [[a.name.replace("self", "input") for a in given if not a.kwarg_only] for given in overloads]
    names = []
    for position in range(max(map(len, positional), default=0)):
        candidates = {overload[position] for overload in positional if position < len(overload)}
        if len(candidates) > 1:
            break
        names.append(candidates.pop())
    defaults = {a.name: a.default_value for given in overloads for a in given if a.has_default_value()}
    return tuple(names), plain_settings(defaults)
