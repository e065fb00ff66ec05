"""The arguments of a call, with a slot in the place of each tensor, so that the call can be made many times."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msprobe_core.check.calls.cases import RecordedCall, Unjudgeable, dtype_of, tensor_entries
from msprobe_core.dump.records import Node, Plain, Tensor, walk
from msprobe_core.io.free_text import is_digest
from msprobe_core.numerics.dtypes import canonical_dtype
from msprobe_core.ops.names import kernel_name
from msprobe_core.ops.traits import Trait, traits_of
from msprobe_core.record.values.nested import map_arguments

# These arguments choose a result's memory or its random generator, and are left out.
_IGNORED_KEYWORDS = ("generator", "pin_memory", "non_blocking", "memory_format", "layout")


@dataclass(frozen=True)
class TensorSlot:
    path: str
    """The tensor's place in the record, such as `input.0`. A tensor that was passed twice has its first place."""


@dataclass(frozen=True)
class DType:
    name: str


@dataclass(frozen=True)
class Device:
    """The device that the call runs on, whichever one was recorded."""


@dataclass
class Arguments:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    entries: dict[str, Tensor]
    """What is known of the tensor of each slot."""

    def get(self, position: int, *names: str, default: Any = None) -> Any:
        """An argument that may be given by position or under one of some names."""
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)

    def fill(self, change: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with each slot, dtype and device changed."""
        return map_arguments(self.args, self.kwargs, (TensorSlot, DType, Device), lambda _, value: change(value))


def decode(case: RecordedCall) -> Arguments:
    """The arguments in a record. They hold plain data only: nothing in them can be called."""
    args, kwargs = case.forward.input_args, case.forward.input_kwargs or {}
    if args is None:
        raise Unjudgeable("its inputs were not recorded (see `data_mode`)")
    arguments = Arguments((), {}, {})
    results = tensor_entries(case.forward.output)
    if is_cast(case):
        arguments.args = (_decode(args[0], "input.0", arguments.entries), DType(dtype_of(results[0])))
        return arguments
    arguments.args = _decode(args, "input", arguments.entries)
    for name, node in kwargs.items():
        if name == "device":
            arguments.kwargs[name] = Device()
        elif name not in _IGNORED_KEYWORDS:
            arguments.kwargs[name] = _decode(node, f"kwargs.{name}", arguments.entries)
    if case.op == "__getitem__" and results and _is_list_index(arguments, results[0]):
        arguments.args = (arguments.args[0], list(arguments.args[1]))
    return arguments


def is_cast(case: RecordedCall) -> bool:
    """Whether it only converts or moves a tensor. Every such op is decoded as `(tensor, dtype)`."""
    takes_tensor = any(isinstance(node, Tensor) for node in (case.forward.input_args or ())[:1])
    return Trait.CAST in traits_of(kernel_name(case.op)) and takes_tensor and bool(tensor_entries(case.forward.output))


def result_entries(case: RecordedCall) -> list[tuple[str, Tensor | Plain | None]]:
    """The path and the entry of each part of the recorded result."""
    return walk(case.forward.output or (), "output")


def _decode(node: Node, path: str, entries: dict[str, Tensor]) -> Any:
    if node is None:
        return None
    if isinstance(node, tuple):
        return tuple(_decode(item, f"{path}.{index}", entries) for index, item in enumerate(node))
    if isinstance(node, Tensor):
        if node.type == "numpy.ndarray":
            raise Unjudgeable("an argument is a NumPy array, whose values are not recorded")
        origin = node.origin
        path = next((first for first, entry in entries.items() if origin and entry.origin == origin), path)
        entries.setdefault(path, node)
        return TensorSlot(path)
    value: Any
    kind, value = (node.type, node.value) if isinstance(node, Plain) else ("opaque", node)
    if kind == "slice":
        return slice(*(None if bound is None else int(bound) for bound in value))
    if kind == "ellipsis":
        return ...
    if kind == "complex":
        return complex(*value)
    if kind == "torch.Size":
        return tuple(map(int, value))
    if kind.endswith(".dtype"):
        return DType(canonical_dtype(value))
    if kind == "torch.device":
        return Device()
    if isinstance(value, str) and is_digest(value):
        raise Unjudgeable(f"an argument is free text, of which only a digest was recorded ({path})")
    if kind != "opaque" and isinstance(value, bool | int | float | str):
        return value
    raise Unjudgeable(f"the value of an argument was not recorded ({path})")


def _is_list_index(arguments: Arguments, result: Tensor) -> bool:
    """A record spells `x[0, 1]` and `x[[0, 1]]` alike. Only the second keeps the number of dimensions."""
    indexed, index = arguments.args[0], arguments.get(1)
    if not (isinstance(indexed, TensorSlot) and isinstance(index, tuple) and all(isinstance(at, int) for at in index)):
        return False
    return bool(index) and len(result.shape) == len(arguments.entries[indexed.path].shape)
