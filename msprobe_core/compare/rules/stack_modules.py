"""Read a call's module off its Python stack, for the peer's L1 dumps, which record no modules."""

import re
from itertools import pairwise

_ENTERS_MODULE = re.compile(r"nn[/\\](modules[/\\]module|cell)\.py, line \d+, in (_wrapped_call_impl|__call__),")
_ATTRIBUTE_CALL = re.compile(r"\bself\.([\w.]+)\(")


def module_from_stack(stack: list[str]) -> str:
    """The attributes through which modules were called, such as `attn.norm`. Those called in a loop have no name."""
    names = []
    for inner, outer in pairwise(stack):
        if _ENTERS_MODULE.search(inner):
            called = set(_ATTRIBUTE_CALL.findall(outer.partition("\n")[2]))
            names += list(called) if len(called) == 1 else []
    return ".".join(reversed(names))
