"""Report the calls of torch.distributed, and their outputs once those have arrived."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist

from msprobe_core.dump.entries import Entry
from msprobe_core.record.backend import Api, Args, Kwargs, Observer
from msprobe_core.record.patching import patched, patched_in_place
from msprobe_torch.calls import schemas
from msprobe_torch.calls.undispatched import npu_batch_functions

_BUFFERS = ("tensor_list", "gather_list", "output", "output_tensor", "output_tensor_list", "output_tensor_lists")
_SENDS, _RECEIVES = ("send", "isend"), ("recv", "irecv")
_LAUNCHES_BATCH = re.compile(r"\w+_coalesced")
_signature = lru_cache(maxsize=64)(inspect.signature)
Finish = Callable[[], None]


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
        self._in_flight: dict[int, tuple[Any, list[Finish]]] = {}
        """By its id: a `Work`, and the calls that are done when it is."""
        self._queued: dict[Any, list[Finish]] = {}
        """By group: the calls of the batch that it is collecting."""
        self._coalescing: set[Any] = set()
        """The groups whose backend defers every call, as NCCL and HCCL do in `batch_isend_irecv`."""
        self._reported = 0

    @contextmanager
    def watching_completion(self) -> Iterator[None]:
        with ExitStack() as undo:
            if dist.is_available():
                undo.enter_context(patched(dist.Work, "wait", self._wait))
                for name in filter(_LAUNCHES_BATCH.fullmatch, list(vars(dist.ProcessGroup))):
                    undo.enter_context(patched(dist.ProcessGroup, name, self._launch_batch))
                undo.enter_context(patched(dist.ProcessGroup, "_start_coalescing", self._start_coalescing))
                undo.enter_context(patched(dist.ProcessGroup, "_end_coalescing", self._end_coalescing))
                for function in npu_batch_functions():
                    undo.enter_context(patched_in_place(function, self._send_batch))
            yield

    def call(self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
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
        api = replace(api, defaults=defaults, receives=receives)
        group = given.get("group") or dist.group.WORLD
        queued = _queue_length(group)
        result, finish = self._observer.call_collective(api, func, args, kwargs, notes)
        self._reported += 1
        tensors = tuple(value for value in given.values() if isinstance(value, torch.Tensor | list | tuple))
        done = partial(finish, tensors)
        if api.name in _SENDS:
            done()
        elif group in self._coalescing or _queue_length(group) > queued:
            self._queued.setdefault(group, []).append(done)
        else:
            self._finish_with(result, [done])
        return result

    def _finish_with(self, work: Any, calls: list[Finish]) -> None:
        if isinstance(work, dist.Work) and calls:
            self._in_flight.setdefault(id(work), (work, []))[1].extend(calls)
        else:
            for done in calls:
                done()

    def _wait(self, original: Callable[..., Any], work: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(work, *args, **kwargs)
        self._finish_with(None, self._in_flight.pop(id(work), (None, []))[1])
        return result

    def _start_coalescing(self, original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(group, *args, **kwargs)
        self._coalescing.add(group)
        return result

    def _end_coalescing(self, original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._coalescing.discard(group)
        return self._launch_batch(original, group, *args, **kwargs)

    def _launch_batch(self, original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
        work = original(group, *args, **kwargs)
        if group not in self._coalescing:
            self._finish_with(work, self._queued.pop(group, []))
        return work

    def _send_batch(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """On older NPUs, torch_npu's `batch_isend_irecv` goes straight to the backend, with one `Work` for all."""
        reported = self._reported
        works = original(*args, **kwargs)
        if self._reported == reported:
            for op in next(iter((*args, *kwargs.values()))):
                receives = ("tensor",) if op.op.__name__ in _RECEIVES else ()
                api = Api("Distributed", op.op.__name__, ("tensor",), receives=receives)
                notes = {"group_ranks": dist.get_process_group_ranks(op.group or dist.group.WORLD), "peer": op.peer}
                finish = self._observer.call_collective(api, lambda _: None, (op.tensor,), {}, notes)[1]
                self._finish_with(works[-1] if works and api.receives else None, [partial(finish, (op.tensor,))])
            self._reported += 1
        return works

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


def _queue_length(group: Any) -> int:
    """Inside `_coalescing_manager`, some collectives are only put on a list."""
    return len(dist.distributed_c10d._world.pg_coalesce_state.get(group, ()))


def _named_rank(given: dict[str, Any], group_ranks: list[int]) -> Any:
    """The source or destination of a call, as a global rank."""
    for name in ("src", "dst"):
        if given.get(name) is not None:
            return int(given[name])
        if given.get(f"group_{name}") is not None:
            return group_ranks[given[f"group_{name}"]]
    return None
