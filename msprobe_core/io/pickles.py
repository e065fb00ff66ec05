"""Read a pickle as data. Nothing that it names is imported or called."""

import pickletools
from dataclasses import dataclass
from typing import Any

_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False}


@dataclass(eq=False)
class Called:
    """A call that the pickle asks for, and the attributes and items that it would give to the result."""

    function: str
    """Such as `collections OrderedDict`."""
    args: tuple[Any, ...]
    state: Any = None
    items: Any = None


def outline(pickled: Any, persistent_ids: list[Any] | None = None) -> Any:
    """Follow the stack of one pickle, from bytes or a file. A global is its name, and a set is a list.

    A persistent id is itself, and is also appended to `persistent_ids`.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(pickled):
        name = opcode.name
        if name == "MARK":
            marks.append(len(stack))
        elif name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument])
        elif name == "BINPERSID" and persistent_ids is not None:
            persistent_ids.append(stack[-1])
        elif name not in ("PROTO", "FRAME", "STOP", "BINPERSID"):
            if pickletools.markobject in opcode.stack_before:
                start = marks.pop() - opcode.stack_before.index(pickletools.markobject)
            else:
                start = len(stack) - len(opcode.stack_before)
            stack[start:] = [_result(name, stack[start:], argument)][: len(opcode.stack_after)]
    return stack[-1]


def _result(name: str, taken: list[Any], argument: Any) -> Any:
    if "TUPLE" in name:
        return tuple(taken)
    if name in ("EMPTY_LIST", "EMPTY_SET", "LIST"):
        return taken
    if name in ("EMPTY_DICT", "DICT"):
        return dict(zip(taken[::2], taken[1::2]))
    if name == "FROZENSET":
        return sorted(taken, key=repr)
    if name == "STACK_GLOBAL":
        return " ".join(taken)
    if name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
        return Called(*taken[:2])
    if name not in ("BUILD", "SETITEM", "SETITEMS", "APPEND", "APPENDS", "ADDITEMS"):
        return _CONSTANTS.get(name, argument)
    target, *given = taken
    if name == "BUILD":
        target.state = given[0]
    elif name == "ADDITEMS":
        target[:] = sorted(target + given, key=repr)
    elif name.startswith("APPEND") and isinstance(target, Called):  # a deque, or a subclass of list
        target.items = target.items or {}
        target.items.update(enumerate(given, len(target.items)))
    elif name.startswith("APPEND"):
        target += given
    elif isinstance(target, Called):
        target.items = {**(target.items or {}), **dict(zip(given[::2], given[1::2]))}
    else:
        target.update(zip(given[::2], given[1::2]))
    return target
