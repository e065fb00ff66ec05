"""Pair weights by their names."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from difflib import SequenceMatcher
from functools import lru_cache

from msprobe_core.ops.aliases import MINDSPORE
from msprobe_core.ops.paths import INDEX, WRAPPERS

# An `INDEX`, and also the number in `layer_3.fc.weight` and `block3.fc.weight`, but not that in `fc1.weight`.
_LAYER_NUMBER = re.compile(r"(?<![^./])\d+(?![^./])|\d+(?=[./][^./]+[./])")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_FILLERS = ("proj", "projection", "linear", "lin", "dense", "to", "w")
_SYNONYMS = {
    **dict.fromkeys(("query", "wq"), "q"),
    **dict.fromkeys(("key", "wk"), "k"),
    **dict.fromkeys(("value", "wv"), "v"),
    **dict.fromkeys(("out", "wo"), "o"),
    **dict.fromkeys(("qkv", "wqkv"), "q k v"),
    "kv": "k v",
    "attn": "attention",
}
_PARAMETERS = {
    **dict.fromkeys(("weight", "w", "kernel", "gamma", "g", "scale"), "weight"),
    **dict.fromkeys(("bias", "b", "beta", "offset", "shift"), "bias"),
    **dict.fromkeys(("running_mean", "moving_mean", "mean"), "mean"),
    **dict.fromkeys(("running_var", "moving_variance", "variance", "var"), "variance"),
}
_PARAMETER = re.compile(rf"(.*?)[./_]({'|'.join(_PARAMETERS)})")
PARAMETER_KINDS = frozenset(_PARAMETERS.values())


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
    return INDEX.sub("*", name)


@lru_cache(maxsize=1 << 18)
def numbers(name: str) -> tuple[int, ...]:
    """Of its layer, its expert and so on."""
    return tuple(map(int, _LAYER_NUMBER.findall(name)))


@lru_cache(maxsize=1 << 18)
def pattern(name: str, depth: int = 0) -> str:
    """The name with `*` for the first `depth` of its `numbers`, or for all. It is the same in every layer."""
    return _LAYER_NUMBER.sub("*", name, count=depth)


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


@lru_cache(maxsize=1 << 18)
def split_parameter(name: str) -> tuple[str, str]:
    """The module and its parameter, in one spelling: `norm` and `bias` for `norm.b`, `norm/beta` and `norm_bias`."""
    if match := _PARAMETER.fullmatch(name):
        return match[1], _PARAMETERS[match[2]]
    module, _, last = name.rpartition(".")
    return module, _PARAMETERS.get(last, last)


def role_words(name: str) -> tuple[str, ...]:
    """The words that tell a weight from the others of its layer, in one spelling: `q` for `to_q` and for `query`."""
    return _role_words(pattern(name))


@lru_cache(maxsize=1 << 12)
def _role_words(name: str) -> tuple[str, ...]:
    module, _, last = name.rpartition(".")
    words = [word.lower() for word in _WORD.findall(f"{module}.{MINDSPORE.arguments.get(last, last)}")]
    return tuple(part for word in words if word not in _FILLERS for part in _SYNONYMS.get(word, word).split())


def name_distance(first: str, second: str) -> tuple[bool, float]:
    return numbers(first) != numbers(second), -SequenceMatcher(None, first, second).quick_ratio()


def _spellings(names: Iterable[str], dropped: int) -> dict[str, Hashable]:
    found: dict[str, Hashable] = {}
    for name in names:
        *path, last = [word for word in name.split(".") if word not in WRAPPERS] or [name]
        if len(path) >= dropped and not any(map(str.isdecimal, path[:dropped])):
            found[name] = (*path[dropped:], MINDSPORE.arguments.get(last, last))
    return found
