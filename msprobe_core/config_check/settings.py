"""Pair the settings of two runs by name, and compare their values by meaning."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from decimal import Decimal, InvalidOperation
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from msprobe_core.checkpoint.names import pair_unique

_ALIASES = {
    alias: names.split()[0]
    for names in (
        "learning_rate lr",
        "batch_size batch bs batch_size_per_gpu",
        "epochs num_epochs max_epochs",
        "weight_decay wd",
        "dropout_rate dropout drop_rate",
        "compute_dtype bf16 fp16 fp32",
        "residual_dtype fp32_residual_connection",
        "softmax_compute_dtype attention_softmax_in_fp32",
    )
    for alias in names.split()
}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_WORDS: dict[str, Hashable] = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("none", "null"), None),
    **{spelling: name for short, name in _DTYPES.items() for spelling in (short, name, f"torch.{name}")},
}
_BOOKKEEPING = re.compile(
    r"(^|_)(log(?!_?prob|_std)|logs|logging|logger|wandb|tensorboard|profile|profiler|save|(output|out|cache)_(dir|path)"
    r"|(project|experiment|exp|run)_name|master_(addr|port)|node_rank|rdzv|visible_devices)(_|$)"
)
_LEAST_SIMILARITY = 0.8
_MOST_COMPARISONS = 250_000  # of names for similarity


class Difference(NamedTuple):
    """One line of a verdict."""

    text: str
    matters: bool = True
    """False if it cannot change the numbers."""


def meaning(value: Any) -> Hashable:
    """Equal for `1e-4` and `0.0001`, `True` and `true`, `0.9 0.95` and `[0.9, 0.95]`."""
    words = re.findall(r"""[^\s,\[\]()'"]+""", str(value))
    return tuple(map(_word_meaning, words))


def can_change_numbers(key: str) -> bool:
    return not _BOOKKEEPING.search(re.sub(r"[-./]", "_", key.lower()))


def pair_keys(bench: Mapping[str, Any], cmp: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """The key on each side, empty where a side lacks it, and how they were paired."""
    ours, theirs = dict.fromkeys(bench), dict.fromkeys(cmp)
    spellings: list[tuple[Callable[[str], str], str]] = [
        (str, "pure name"),
        (lambda key: key.lower().replace("-", "_"), "pure name"),
        (_last_part, "pure name"),
        (lambda key: _ALIASES.get(_last_part(key), key), "mapping"),
    ]
    for spell, how in spellings:
        for key, other in pair_unique(*({name: spell(name) for name in side} for side in (ours, theirs))).items():
            del ours[key], theirs[other]
            yield key, other, how
    for key in list(ours) if len(ours) * len(theirs) <= _MOST_COMPARISONS else ():
        ratios = ((SequenceMatcher(None, _last_part(key), _last_part(other)).ratio(), other) for other in theirs)
        ratio, other = max(ratios, default=(0, ""))
        if ratio > _LEAST_SIMILARITY:
            del ours[key], theirs[other]
            yield key, other, f"similarity:{ratio:.3f}"
    yield from [(key, "", "") for key in ours] + [("", key, "") for key in theirs]


def setting_meaning(key: str, value: Any, how: str) -> Hashable:
    """Beside `compute_dtype`, the flag `--bf16` stands for its dtype."""
    named = [word for word in _last_part(key).split("_") if word in _DTYPES]
    return meaning(named[0] if how == "mapping" and named and meaning(value) == (True,) else value)


def _word_meaning(word: str) -> Hashable:
    try:
        number = Decimal(word)
    except InvalidOperation:
        return _WORDS.get(word.lower(), word)
    return number if number.is_finite() else word.lower()


def _last_part(key: str) -> str:
    return key.rpartition(".")[2].lower().replace("-", "_")
