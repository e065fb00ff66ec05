"""Pair weights by their names."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping

from msprobe_core.ops.aliases import MINDSPORE

_WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def pair_by_name(targets: Collection[str], goldens: Collection[str]) -> dict[str, str]:
    """Equal names, then those that differ by wrappers, a framework's word for a parameter, or one side's prefix."""
    pairs = {name: name for name in targets if name in goldens}
    for dropped in ((0, 0), (1, 0), (0, 1), (2, 0), (0, 2)):
        taken = set(pairs.values())
        ours = _spellings((name for name in targets if name not in pairs), dropped[0])
        theirs = _spellings((name for name in goldens if name not in taken), dropped[1])
        pairs |= pair_unique(ours, theirs)
    return pairs


def pair_unique(ours: Mapping[str, Hashable], theirs: Mapping[str, Hashable]) -> dict[str, str]:
    """Each side gives the spellings of its names. Pair those whose spelling occurs once on each side."""
    first, second = Counter(ours.values()), Counter(theirs.values())
    by_spelling = {spelling: name for name, spelling in theirs.items()}
    return {name: by_spelling[spelling] for name, spelling in ours.items() if first[spelling] == second[spelling] == 1}


def template(name: str) -> str:
    """The name with `*` for the numbers of layers and experts."""
    return _NUMBER.sub("*", name)


def numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, _NUMBER.findall(name)))


def _spellings(names: Iterable[str], dropped: int) -> dict[str, Hashable]:
    found: dict[str, Hashable] = {}
    for name in names:
        *path, last = [word for word in name.split(".") if word not in _WRAPPERS] or [name]
        if len(path) >= dropped and not any(map(str.isdecimal, path[:dropped])):
            found[name] = (*path[dropped:], MINDSPORE.arguments.get(last, last))
    return found
