"""Ops that choose among scores along an axis, and which of the scores decide their result."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from msprobe_core.ops.names import normal_name


class Choice(NamedTuple):
    arguments: tuple[str, ...]
    """The positional arguments after the scores."""
    axis: int | None
    """The default axis; None for all elements as one row."""
    deciding: Callable[[int, int], range]
    """From the length of a row and the argument `k`: the ranks of the scores whose order decides the result."""
    largest: bool = False
    """Whether ranks count from the largest score, unless the argument `largest` says otherwise."""
    needs_axis: bool = False
    """Without an axis it gives a value and no index."""


_FIRST = Choice(("dim",), None, lambda length, k: range(2))
_ALL = Choice(("dim",), -1, lambda length, k: range(length))

_CHOICES = {
    "argmax": _FIRST._replace(largest=True),
    "argmin": _FIRST,
    **dict.fromkeys(("max", "maxdim", "argmaxwithvalue"), _FIRST._replace(largest=True, needs_axis=True)),
    **dict.fromkeys(("min", "mindim", "argminwithvalue"), _FIRST._replace(needs_axis=True)),
    "topk": Choice(("k", "dim", "largest"), -1, lambda length, k: range(k + 1), largest=True),
    "sort": _ALL,
    "argsort": _ALL,
    "kthvalue": Choice(("k", "dim"), -1, lambda length, k: range(k - 2, k + 1)),
    "median": Choice(("dim",), None, lambda length, k: range((length - 3) // 2, (length + 3) // 2), needs_axis=True),
}


@lru_cache(maxsize=4096)
def choice_of(op: str) -> Choice | None:
    """`op` may be in any spelling, such as MindSpore's `TopkExt`."""
    return _CHOICES.get(normal_name(op).removesuffix("ext"))


PICKING = frozenset(("gather", "takealongdim", "getitem", "crossentropy", "nllloss", "logsumexp", "multinomial"))
"""The ops that can take one number from each row of logits."""
