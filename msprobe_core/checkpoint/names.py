"""Pair weights by their names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from msprobe_core.ops.aliases import MINDSPORE

_WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def pair_by_name(targets: Collection[str], goldens: Collection[str]) -> dict[str, str]:
    """Equal names, then those that differ by wrappers, a framework's word for a parameter, or one side's prefix."""
    pairs = {name: name for name in targets if name in goldens}
    for dropped in ((0, 0), (1, 0), (0, 1), (2, 0), (0, 2)):
        taken = set(pairs.values())
        ours = _by_spelling((name for name in targets if name not in pairs), dropped[0])
        theirs = _by_spelling((name for name in goldens if name not in taken), dropped[1])
        pairs |= {ours[key][0]: theirs[key][0] for key in ours if len(ours[key]) == len(theirs.get(key, ())) == 1}
    return pairs


def template(name: str) -> str:
    """The name with `*` for the numbers of layers and experts."""
    return _NUMBER.sub("*", name)


def numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, _NUMBER.findall(name)))


def _by_spelling(names: Iterable[str], dropped: int) -> dict[tuple[str, ...], list[str]]:
    groups = defaultdict(list)
    for name in names:
        *path, last = [word for word in name.split(".") if word not in _WRAPPERS] or [name]
        if len(path) >= dropped and not any(map(str.isdecimal, path[:dropped])):
            groups[(*path[dropped:], MINDSPORE.arguments.get(last, last))].append(name)
    return groups
