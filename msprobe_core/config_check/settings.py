"""Pair the settings of two runs by name."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

from msprobe_core.checkpoint.names import pair_unique
from msprobe_core.config_check.environment import COUNTERPARTS
from msprobe_core.config_check.values import DTYPES, meaning
from msprobe_core.io.free_text import digest, is_digest

_ALIASES = {
    alias: names.split()[0]
    for names in (
        "learning_rate lr",
        "batch_size batch bs",
        "epochs num_epochs max_epochs",
        "weight_decay wd",
        "dropout_rate dropout drop_rate",
        "compute_dtype bf16 fp16 fp32",
        "residual_dtype fp32_residual_connection",
        "softmax_compute_dtype attention_softmax_in_fp32",
        *(" ".join(names).lower() for names in COUNTERPARTS),
    )
    for alias in names.split()
}
_LEAST_SIMILARITY = 0.8
_MOST_COMPARISONS = 250_000  # of names for similarity


def split_key(key: str) -> tuple[str, tuple[str, ...]]:
    """What the setting belongs to, such as a file or the environment, and the parts of its name in one spelling."""
    scope, _, name = key.rpartition(": ")
    if name.startswith("export "):
        scope, name = f"{scope} export", name.removeprefix("export ")
    return scope, tuple((name.lower() if len(name) > 1 else name).replace("-", "_").split("."))


def pair_keys(bench: Mapping[str, Any], cmp: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """The key on each side, empty where a side lacks it, and how they were paired."""
    ours, theirs = dict.fromkeys(bench), dict.fromkeys(cmp)
    spellings: list[tuple[Callable[[str], Hashable], str]] = [
        (str, "pure name"),
        (split_key, "pure name"),
        (lambda key: (split_key(key)[0], _last_part(key)), "pure name"),
        (lambda key: (split_key(key)[0], _ALIASES.get(_last_part(key), key)), "mapping"),
    ]
    if any(map(is_digest, [*ours, *theirs])):  # the other side may have such a name in clear
        spellings.append((digest, "pure name"))
    for spell, how in spellings:
        for key, other in pair_unique(*({name: spell(name) for name in side} for side in (ours, theirs))).items():
            if _share_sections(key, other):
                del ours[key], theirs[other]
                yield key, other, how
    if len(ours) * len(theirs) <= _MOST_COMPARISONS:
        for key in list(ours):
            ratios = ((SequenceMatcher(None, _last_part(key), _last_part(other)).ratio(), other) for other in theirs)
            ratio, other = max(ratios, default=(0, ""))
            if ratio > _LEAST_SIMILARITY:
                del ours[key], theirs[other]
                yield key, other, f"similarity:{ratio:.3f}"
    yield from [(key, "", "") for key in ours] + [("", key, "") for key in theirs]


def setting_meaning(key: str, value: Any, how: str) -> Hashable:
    """Beside `compute_dtype`, the flag `--bf16` stands for its dtype."""
    named = [word for word in _last_part(key).split("_") if word in DTYPES]
    return meaning(named[0] if how == "mapping" and named and meaning(value) is True else value)


def _share_sections(key: str, other: str) -> bool:
    """`lr` may be `optim.lr`, but `vision.freeze` is not `text.freeze`."""
    first, second = (split_key(name)[1][:-1] for name in (key, other))
    return all(ours == theirs for ours, theirs in zip(reversed(first), reversed(second)))


def _last_part(key: str) -> str:
    return split_key(key)[1][-1]
