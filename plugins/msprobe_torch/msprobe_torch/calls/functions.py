"""The record name of each function that a TorchFunctionMode reports, and what is known of its arguments."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from msprobe_core.record.backend import Api, Args, Kwargs
from msprobe_core.record.calls.arguments import signature_of
from msprobe_torch.calls import schemas
from msprobe_torch.calls.callsites import CallSite

_VIEW_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag"}
# Calls that compute no tensor: they ask about one, convert it to Python, or manage its hooks and memory.
_QUERIES = frozenset(
    """size dim ndimension numel nelement stride storage_offset element_size data_ptr const_data_ptr get_device item
    tolist numpy untyped_storage storage storage_type register_hook register_post_accumulate_grad_hook retain_grad
    requires_grad_ record_stream share_memory_ backward grad result_type promote_types can_cast has_names dim_order
    device sparse_dim dense_dim qscheme _nnz _typed_storage _parse_to _set_grad_enabled _set_multithreading_enabled
    _set_view_replay_enabled _enter_autocast _exit_autocast _log_api_usage_once _has_compatible_shallow_copy_type
    _assert __len__ __repr__ __format__ __hash__ __int__ __float__ __index__ __complex__ __array__ __array_wrap__
    __deepcopy__ __reduce_ex__ __setstate__ __dir__ __contains__ __dlpack__ __dlpack_device__ __set__
    __delete__""".split()
)
_RECURRENT = {f"{name}{cell}" for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for cell in ("", "_cell")}
_NAMESPACES = {"aten": "Aten", "npu": "NPU", "_c10d_functional": "Distributed"}
# The mode is told the method behind an operator. These are the ones whose own name differs from the operator's.
_OPERATORS = {"div": "truediv", "remainder": "mod", "floor_divide": "floordiv", "positive": "pos"}
_MISNAMED = {"__rdiv__": "__rtruediv__", "__idiv__": "__itruediv__"}


class Usage(NamedTuple):
    """One way of calling a function."""

    api: Api
    moved: tuple[str, ...] = ()
    """The keyword arguments that the caller wrote by position."""
    unwritten: tuple[tuple[str, Any], ...] = ()
    """The keyword arguments that the caller seems not to have written, with their defaults."""

    def written(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The same call as its caller wrote it. PyTorch's Python functions hand a mode every argument, by name."""
        kwargs = dict(kwargs)
        args += tuple(map(kwargs.pop, self.moved))
        for name, default in self.unwritten:
            if kwargs[name] is default:
                del kwargs[name]
        return args, kwargs


class TorchFunction:
    """A function that was reported to the mode."""

    def __init__(self, func: Callable[..., Any]) -> None:
        self.api = _identify(func)
        """None if it is not recorded."""
        self.is_python = inspect.isfunction(func)
        self.parameters = _parameters(func)
        """Empty unless it is written in Python."""
        self.has_varargs = any(p.kind is p.VAR_POSITIONAL for p in self.parameters.values())
        self._func = func

    def usage(self, site: CallSite, positional: int, keywords: Collection[str]) -> Usage:
        api = self.api
        assert api is not None
        if site.operator and api.prefix == "Tensor" and not api.name.startswith("__"):
            stem = api.name.removesuffix("_")
            side = site.operator_side or ("" if stem == api.name else "i")
            api = replace(api, name=f"__{side}{_OPERATORS.get(stem, stem)}__")
        if not self.parameters:
            names, defaults = schemas.arguments(self._func, api.prefix == "Tensor", positional, keywords)
            return Usage(replace(api, arg_names=names, defaults=defaults))
        moved = []
        for name in api.arg_names[positional : site.positional + (api.prefix == "Tensor")]:
            if name not in keywords:
                break
            moved.append(name)
        unwritten = [name for name in keywords if name not in (*moved, *site.keywords) and name in self.parameters]
        return Usage(api, tuple(moved), tuple((name, self.parameters[name].default) for name in unwritten))


def _identify(func: Callable[..., Any]) -> Api | None:
    name = getattr(func, "__name__", "")
    if name == "__get__":
        name = getattr(getattr(func, "__self__", None), "__name__", "")
        return Api("Tensor", name) if name in _VIEW_PROPERTIES else None
    if qualified := schemas.qualified_name(func):
        namespace, _, name = qualified.partition("::")
        prefix = _NAMESPACES.get(namespace, namespace)
        return None if namespace == "profiler" else Api(prefix, name, in_place=name.endswith("_"))
    if not name or name in _QUERIES or name.lstrip("_").startswith(("is_", "sym_")):
        return None
    arguments = signature_of(_declared(func)) if inspect.isfunction(func) else ((), {})
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    return Api(*_record_name(func, name), *arguments, in_place=in_place)


def _record_name(func: Callable[..., Any], name: str) -> tuple[str, str]:
    module = getattr(func, "__module__", None) or ""
    owner = getattr(func, "__qualname__", "").partition(".")[0]
    if owner in ("Tensor", "TensorBase") or getattr(torch.Tensor, name, None) is func:
        return "Tensor", _MISNAMED.get(name, name)
    if module == "torch.distributed.distributed_c10d":
        return "Distributed", name
    # `seed_all` may have wrapped it.
    functional = [key for key, value in vars(torch.nn.functional).items() if func in (value, _inside(value))]
    if functional or module == "torch.nn.functional":
        return "Functional", name if name in functional or not functional else functional[0]
    # mindstudio-probe drops the `linalg_`, also where that confuses torch.norm and torch.linalg.norm.
    short = name.removeprefix("linalg_")
    return "VF" if name in _RECURRENT else "Torch", name if short in vars(torch) else short


def _inside(value: Any) -> Any:
    return getattr(value, "__wrapped__", None) if inspect.isfunction(value) else None


def _declared(func: Callable[..., Any]) -> Callable[..., Any]:
    """The function that has the signature: `max_pool2d` and its like only choose between two that share one."""
    return schemas.dispatched(func) or func


def _parameters(func: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(_declared(func)).parameters) if inspect.isfunction(func) else {}
    except (TypeError, ValueError):
        return {}
