"""One spelling for the name of an op or a module class, whichever framework or variant it comes from."""

import re

_OPERATOR = re.compile(r"__[ri](add|sub|mul|div|truediv|floordiv|mod|pow|matmul|and|or|xor|[lr]shift)__")


def normal_name(op: str) -> str:
    """Lower case without underscores: `layer_norm` and `LayerNorm` agree, as do `add`, `add_` and `__add__`.

    mindstudio-probe writes a primitive as `attribute.Class`, and FSDP puts its name before a wrapped class's.
    """
    return op.rpartition(".")[2].replace("_", "").lower().removeprefix("fsdp")


def kernel_name(op: str) -> str:
    """The normal name of the kernel behind a variant: `__radd__` and `_foreach_add_` both run `add`."""
    name = normal_name(match[1] if (match := _OPERATOR.fullmatch(op)) else op).removeprefix("foreach")
    return "div" if name == "truediv" else name


def is_collective(prefix: str) -> bool:
    return "distributed" in prefix.lower() or "c10d" in prefix


def is_gradient(op: str) -> bool:
    return op.endswith(("_backward", "_grad"))
