"""Turn the name in a record into a PyTorch op, and into nothing else. Every use of private API for that is here."""

import inspect
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

_NAMESPACES = {"Torch": torch, "Functional": torch.nn.functional, "Tensor": torch.Tensor, "VF": torch._VF}
_PROPERTIES = ("T", "mT", "H", "mH", "real", "imag")
_OPERATORS = re.compile(
    r"__([ri]?(add|sub|mul|matmul|(true|floor)?div|mod|pow|and|or|xor|[lr]shift)|eq|ne|[lg][te]|neg|pos|abs|invert"
    r"|[gs]etitem|reversed)__"
)
# Ops on tensors that the dispatcher knows under other names or not at all.
_WITHOUT_SCHEMA = {"Tensor": ("to", "new_tensor"), "Torch": ("tensor", "as_tensor", "asarray")}
# They have a tensor op's schema, but reach a file or memory that is not their arguments'.
_UNSAFE = re.compile(
    r"from_file|set_?$|set_data|.*unsafe_(index|view|masked).*|.*as_strided.*|_reshape_alias.*|_?backward$"
)


def find_op(prefix: str, name: str) -> Callable[..., Any] | None:
    if not name.isidentifier() or _UNSAFE.match(name):
        return None
    if prefix == "Tensor" and name in _PROPERTIES:
        return lambda tensor: getattr(tensor, name)
    if prefix not in _NAMESPACES:  # a namespace of the dispatcher
        return _dispatched(prefix.lower() if prefix in ("Aten", "NPU") else prefix, name)
    if prefix == "Torch" and name not in vars(torch) and _dispatched("aten", f"linalg_{name}"):
        name = f"linalg_{name}"  # records drop the package where that is not ambiguous
    func = vars(torch).get(name) if prefix == "Torch" else getattr(_NAMESPACES[prefix], name, None)
    if name in _WITHOUT_SCHEMA.get(prefix, ()) or (prefix == "Tensor" and _OPERATORS.fullmatch(name)):
        return func
    if inspect.isroutine(func) and func in _overridable(torch.nn.functional) | _overridable(torch.functional):
        return func
    if (op := _dispatched("aten", name)) is None:
        return None
    package, _, member = name.partition("_")
    if func is None and package in ("linalg", "fft", "special"):
        func = getattr(getattr(torch, package), member, None)
    return func if inspect.isroutine(func) else op


@cache
def _overridable(namespace: Any) -> frozenset[Any]:
    """PyTorch's own list of the functions in a namespace that work on tensors."""
    return frozenset(torch.overrides.get_overridable_functions()[namespace])


def _dispatched(namespace: str, name: str) -> Callable[..., Any] | None:
    """The dispatcher's op of that name, if it returns or writes a tensor."""
    packet = getattr(getattr(torch.ops, namespace, None), name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return None
    schemas = [getattr(packet, overload)._schema for overload in packet.overloads()]
    results = [part for schema in schemas for part in (*schema.returns, *(a for a in schema.arguments if a.is_write))]
    return packet if any("Tensor" in str(part.type) for part in results) else None
