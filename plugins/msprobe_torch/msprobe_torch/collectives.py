"""The calls of torch.distributed, which a mode sees however they were imported."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from msprobe_core.dump.entries import Entry
from msprobe_core.record.backend import Api, Args, Kwargs, Observer
from msprobe_core.record.patching import patched
from msprobe_torch import schemas

_C10D = "torch.distributed.distributed_c10d"
_BUFFERS = ("tensor_list", "gather_list", "output", "output_tensor", "output_tensor_list", "output_tensor_lists")
_SENDS, _RECEIVES = ("send", "isend"), ("recv", "irecv")
_signature = cache(inspect.signature)


def world_size() -> int | None:
    """None before the processes have formed a group."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else None


def describe(value: Any) -> Entry | None:
    """An entry for a group or a reduction."""
    if not dist.is_available():
        return None
    if isinstance(value, dist.ProcessGroup):
        return {"type": "torch.ProcessGroup", "group_ranks": dist.get_process_group_ranks(value)}
    if isinstance(value, dist.ReduceOp.RedOpType) or type(value) is dist.ReduceOp:
        return {"type": "torch.distributed.ReduceOp", "value": str(getattr(value, "op", value))}
    return None


class Collectives:
    """Reports each call, and its output once the program has waited for it."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._in_flight: dict[int, tuple[Any, Callable[[Any], None], Args]] = {}

    @contextmanager
    def watching_waits(self) -> Iterator[None]:
        if not dist.is_available():
            yield
            return
        with patched(dist.Work, "wait", self._wait):
            yield

    def call(self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs, caller: FrameType) -> Any:
        if schemas.qualified_name(func):
            return self._call_functional(api, func, args, kwargs)
        try:
            bound = _signature(func).bind(*args, **kwargs)
            bound.apply_defaults()
            given = bound.arguments
            notes = {"group_ranks": dist.get_process_group_ranks(given.get("group") or dist.group.WORLD)}
            root = _named_rank(given, notes["group_ranks"])
        except Exception:  # there is no group, or this rank is not in it: the call itself deals with that
            return func(*args, **kwargs)
        if api.name in _SENDS + _RECEIVES and root is not None:
            notes["peer"] = root
        is_filled = api.name in (*_RECEIVES, "scatter") or (api.name == "broadcast" and root != dist.get_rank())
        defaults = {**api.defaults, "op": str(dist.ReduceOp.SUM)} if "op" in given else api.defaults
        receives = (*_BUFFERS, "tensor") if is_filled else _BUFFERS
        api = replace(api, name=_name_as_called(api.name, caller), defaults=defaults, receives=receives)
        result, finish = self._observer.call_collective(api, func, args, kwargs, notes)
        tensors = tuple(value for value in given.values() if isinstance(value, torch.Tensor | list | tuple))
        if isinstance(result, dist.Work) and api.name not in _SENDS:
            self._in_flight[id(result)] = result, finish, tensors
        else:
            finish(tensors)
        return result

    def _wait(self, original: Callable[..., Any], work: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(work, *args, **kwargs)
        if (call := self._in_flight.pop(id(work), None)) is not None:
            call[1](call[2])
        return result

    def _call_functional(self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """DTensor's collectives. Their users wait where no mode sees it, so the recorder waits at once."""
        group = {**dict(zip(api.arg_names, args)), **kwargs}.get("group_name")
        if group is None:
            return func(*args, **kwargs)
        group = dist.distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group
        notes = {"group_ranks": dist.get_process_group_ranks(group)}
        result, finish = self._observer.call_collective(api, func, args, kwargs, notes)
        with torch.no_grad():
            for tensor in result if isinstance(result, list) else [result]:
                torch.ops._c10d_functional.wait_tensor(tensor)
        finish(result)
        return result


def _named_rank(given: dict[str, Any], group_ranks: list[int]) -> Any:
    """The source or destination of a call, as a global rank."""
    for name in ("src", "dst"):
        if given.get(name) is not None:
            return int(given[name])
        if given.get(f"group_{name}") is not None:
            return group_ranks[given[f"group_{name}"]]
    return None


def _name_as_called(name: str, caller: FrameType) -> str:
    """The older names of the calls on one flat tensor only pass the call on to the newer."""
    is_alias = name.endswith("_single") and caller.f_globals.get("__name__") == _C10D
    return caller.f_code.co_name if is_alias and caller.f_code.co_name.endswith(("_tensor", "_base")) else name
