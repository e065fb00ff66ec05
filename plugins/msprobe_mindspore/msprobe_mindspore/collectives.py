"""MindSpore's communication ops, with the ranks that take part in each."""

from collections.abc import Callable
from typing import Any

from mindspore import communication

from msprobe_core.record.backend import Api, Args, Observer
from msprobe_mindspore.patches import Patches


def is_initialised() -> bool:
    return bool(communication.GlobalComm.INITED)


def is_collective(primitive: Any) -> bool:
    return type(primitive).__module__.endswith("comm_ops") and "group" in primitive.attrs


def call_primitive(observer: Observer, api: Api, call: Callable[..., Any], primitive: Any, args: Args) -> Any:
    notes = {"group_ranks": communication.get_process_group_ranks(primitive.attrs["group"])}
    output, finish = observer.call_collective(api, call, args, {}, notes)
    finish(output)
    return output


def add_functions(patches: Patches) -> None:
    return
