"""The calls of a `structure` dump, which names them only in construct.json."""

from collections import defaultdict

from msprobe_core.dump.model import Call, Dump
from msprobe_core.errors import MsprobeError
from msprobe_core.textfile import read_document


def structure_of(dump: Dump) -> list[Call]:
    """The forward calls, linked and in the order of their ends, as those of any other dump."""
    path = dump.folder / "construct.json"
    construct = read_document(path)
    if not isinstance(construct, dict):
        raise MsprobeError(f"{path} does not hold the parent of each call. Copy or record it again.")
    children: dict[str | None, list[str]] = defaultdict(list)
    for name, parent in construct.items():
        parent = str(parent[0] if parent and isinstance(parent, list) else parent)  # Megatron adds the micro-step
        children[parent if parent in construct else None].append(name)
    calls: list[Call] = []

    def add(name: str, parent: Call | None) -> None:
        call = Call(name, {})
        if call.is_backward:
            return
        if parent is not None:
            call.parent, call.module = parent, call.module if call.kind == "module" else parent.module
        for child in children[name]:
            add(child, call)
        call.index = len(calls)
        calls.append(call)

    for name in children[None]:
        add(name, None)
    return calls
