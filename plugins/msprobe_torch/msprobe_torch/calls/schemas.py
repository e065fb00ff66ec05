"""The argument names and defaults of PyTorch's native functions, from its private table of operator schemas."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from msprobe_core.record.calls.arguments import plain_settings

_Overload, _Packet = torch._ops.OpOverload, torch._ops.OpOverloadPacket
_ENUMERATIONS = ("ScalarType", "Layout", "MemoryFormat")  # a schema gives their defaults, and a reduction's, as numbers


def qualified_name(func: Any) -> str:
    """`namespace::name` for a function of `torch.ops`; empty for any other."""
    if isinstance(func, _Overload):
        func = func.overloadpacket
    return func._qualified_op_name if isinstance(func, _Packet) else ""


def dispatched(func: Callable[..., Any]) -> Callable[..., Any] | None:
    return getattr(torch._jit_internal, "boolean_dispatched", {}).get(func, {}).get("if_false")


def arguments(
    func: Any, is_method: bool, positional: int, keywords: Collection[str]
) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The names and defaults on which all overloads agree that fit a call with these arguments."""
    fitting = [given for given in _overloads(func, is_method) if _fits(given, positional, keywords)]
    if not fitting:
        return ("input",) if is_method else (), {}
    names = []
    for candidates in zip(*(given[:positional] for given in fitting)):
        if len({_name(argument) for argument in candidates}) > 1:
            break
        names.append(_name(candidates[0]))
    first, *others = map(_defaults, fitting)
    agreed = {name: value for name, value in first.items() if all(name in o and o[name] == value for o in others)}
    return tuple(names), plain_settings(agreed)


def _overloads(func: Any, is_method: bool) -> list[list[Any]]:
    if isinstance(func, _Overload):
        return [func._schema.arguments]
    packet = func if isinstance(func, _Packet) else getattr(torch.ops.aten, getattr(func, "__name__", ""), None)
    if not isinstance(packet, _Packet):
        return []
    found = [getattr(packet, overload)._schema for overload in packet.overloads()]
    # Schemas without a tensor are TorchScript's arithmetic on numbers. A method's `self` need not be listed first.
    return [
        sorted(schema.arguments, key=lambda argument: is_method and argument.name != "self")
        for schema in found
        if "Tensor" in str(schema)
    ]


def _fits(given: list[Any], positional: int, keywords: Collection[str]) -> bool:
    if positional > sum(not argument.kwarg_only for argument in given):
        return False
    rest = given[positional:]
    required = {_name(argument) for argument in rest if not argument.has_default_value()}
    # Python adds `requires_grad` to every factory.
    return required <= set(keywords) <= {*map(_name, rest), "requires_grad"}


def _name(argument: Any) -> str:
    return "input" if argument.name == "self" else argument.name


def _defaults(given: list[Any]) -> dict[str, Any]:
    return {
        argument.name: argument.default_value
        for argument in given
        if argument.has_default_value()
        and argument.name != "reduction"
        and (argument.default_value is not None or "Tensor" in str(argument.type))  # else the op picks a value itself
        and not any(name in str(argument.real_type) for name in _ENUMERATIONS)
    }
