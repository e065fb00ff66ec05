"""How the terminal and the pages group causes and say where they lie."""

import re
from collections.abc import Iterable

from msprobe_core.compare.verdict import Cause

_MEASURED = re.compile(r"\d\.\de[-+]\d\d|[\d.]+(?=%| times)|are equal|differ by \d\.\de[-+]\d\d")
_COUNT = re.compile(r"[\d,]+ of (?=its )")  # one fault spoils another number of elements in each layer
_LAYER = re.compile(r"(?<![^\s.])\d+(?=\.[^\d\s]|$)|(?<=[^\d\s][._])\d+")


def by_reason(causes: Iterable[Cause]) -> list[list[Cause]]:
    """The causes that share a phase and a message, in the order of each group's first.

    At one place of several layers, the messages may differ in what was measured and in the layer's number.
    """
    groups: list[list[Cause]] = []
    known: dict[tuple[str, ...], list[Cause]] = {}
    for cause in causes:
        general = _LAYER.sub("*", _MEASURED.sub("", cause.message))
        uncounted = _COUNT.sub("", cause.message)
        keys = (cause.phase, uncounted), (cause.phase, general, _LAYER.sub("*", cause.module), cause.source)
        group = known.get(keys[0]) or known.get(keys[1]) or []
        if not group:
            groups.append(group)
        group.append(cause)
        known.update(dict.fromkeys(keys, group))
    return groups


def where(cause: Cause) -> str:
    return f"{cause.module or 'the root'} ({cause.phase}, step {cause.step}, rank {cause.rank})"
