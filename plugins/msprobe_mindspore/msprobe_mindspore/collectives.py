"""MindSpore's communication ops, with the ranks that take part in each."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from mindspore import communication

from msprobe_core.dump.entries import Entry
from msprobe_core.record.backend import Api, Args, Kwargs, Observer
from msprobe_core.record.calls.arguments import signature_of
from msprobe_core.record.patching import patched
from msprobe_mindspore.internals import NativeTensor
from msprobe_mindspore.patches import PatchSet

_NAMESPACES = {
    "mindspore.communication.comm_func": "Distributed",
    "mindspore.ops.communication": "Distributed",
    "mindspore.mint.distributed": "MintDistributed",
}
_COLLECTIVES = ("all_", "reduce", "gather", "scatter", "broadcast", "send", "isend", "recv", "irecv", "barrier")
_BUFFERS = ("output", "output_tensor", "output_tensor_list", "tensor_list", "gather_list")
_POINT_TO_POINT = {"send": "dst", "isend": "dst", "recv": "src", "irecv": "src"}


def is_initialised() -> bool:
    return bool(communication.GlobalComm.INITED)


def group_ranks(group: str | None) -> list[int]:
    if group is None or group in ("hccl_world_group", communication.GlobalComm.WORLD_COMM_GROUP):
        return list(range(communication.get_group_size()))
    return list(communication.get_process_group_ranks(group))


def is_collective(primitive: Any) -> bool:
    return type(primitive).__module__.endswith(".comm_ops") and "group" in primitive.attrs


def call_primitive(observer: Observer, api: Api, call: Callable[..., Any], primitive: Any, args: Args) -> Any:
    attributes = primitive.attrs
    peer = attributes.get("dest_rank", attributes.get("src_rank")) if api.name in ("Send", "Receive") else None
    output, finish = observer.call_collective(api, call, args, {}, _notes(group_ranks, attributes["group"], peer))
    finish(output)
    return output


def add_functions(patches: PatchSet) -> None:
    for module, prefix in _NAMESPACES.items():
        for name, report in collectives_of(sys.modules.get(module), prefix, group_ranks):
            patches.add(sys.modules[module], name, report)


def collectives_of(namespace: Any, prefix: str, ranks: Callable[[Any], list[int]]) -> Iterator[tuple[str, Any]]:
    """The functions that exchange tensors, each with what reports it. `ranks` gives the members of a group."""
    for name, function in list(getattr(namespace, "__dict__", {}).items()):
        if inspect.isfunction(function) and name.startswith(_COLLECTIVES) and "object" not in name:
            yield name, _Collective(Api(prefix, name, *signature_of(function)), ranks)


class _Collective:
    """The output is what the function returns or else its arguments, read once the communication has finished."""

    def __init__(self, api: Api, ranks: Callable[[Any], list[int]]) -> None:
        self._api = api
        self._ranks = ranks

    def __call__(self, observer: Observer, original: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        named = {**self._api.defaults, **dict(zip(self._api.arg_names, args)), **kwargs}
        notes = _notes(self._ranks, named.get("group"), named.get(_POINT_TO_POINT.get(self._api.name, "")))
        api = replace(self._api, receives=_buffers(self._api.name, named))
        result, finish = observer.call_collective(api, original, args, kwargs, notes)
        parts = result if isinstance(result, tuple) else (result,)
        output = tuple(filter(_holds_tensors, parts)) or tuple(filter(_holds_tensors, (*args, *kwargs.values())))
        handle = next((part for part in parts if hasattr(part, "wait") and hasattr(part, "__dict__")), None)
        if handle is None:
            finish(output)
        else:
            _after_wait(handle, lambda: finish(output))
        return result


def _buffers(name: str, named: Kwargs) -> tuple[str, ...]:
    """The arguments whose content the call only overwrites."""
    receives = name in ("recv", "irecv", "scatter")
    if name == "broadcast" and is_initialised():
        receives = named.get("src") != communication.get_rank()
    return (*_BUFFERS, "tensor") if receives else _BUFFERS


def _after_wait(handle: Any, action: Callable[[], None]) -> None:
    def wait(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with patch:
            result = original(*args, **kwargs)
        action()
        return result

    patch = ExitStack()
    patch.enter_context(patched(handle, "wait", wait))


def _holds_tensors(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list | tuple) and value else value, NativeTensor)


def _notes(ranks: Callable[[Any], list[int]], group: Any, peer: int | None) -> Entry:
    notes: Entry = {} if peer is None else {"peer": peer}
    with suppress(Exception):  # a group that is wrong is for the call itself to report
        notes["group_ranks"] = ranks(group)
    return notes
