"""One run as the columns from which the page draws its tree and a call's details.

A step may have 100,000 records, so this only flattens them; `model.js` does the rest, on demand.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import count
from typing import Any, TypeVar

import numpy as np

from msprobe_core.compare.pair.estimate import is_masked
from msprobe_core.compare.pair.run import Side, content_of, value_of
from msprobe_core.compare.pair.vocabulary import Vocabulary
from msprobe_core.dump.entries import STATISTICS
from msprobe_core.dump.records import Call, Leaf, nonfinite_counts
from msprobe_core.numerics.dtypes import Array
from msprobe_core.report.html.wording import number

Table = dict[str, Any]
_Key = TypeVar("_Key", bound=Hashable)


class RunData:
    """Rows refer to each other by position, with -1 for none.

    The `listed` records have a row for each of their tensors. The `detailed` ones, which must be listed, also have
    shapes, statistics, argument names and settings. Both are in the order of the dump.
    """

    def __init__(self, side: Side, listed: Iterable[Call], detailed: Sequence[Call]) -> None:
        self._side = side
        self._calls = side.dump.calls
        self._detailed = detailed
        self.leaves = [leaf for call in listed for leaf in call.leaves if leaf.is_tensor]
        owners = np.array([leaf.call.index for leaf in self.leaves], np.intp)
        self._leaf_counts = np.bincount(owners, minlength=len(self._calls))
        is_detailed = np.zeros(len(self._calls), bool)
        is_detailed[[call.index for call in detailed]] = True
        self.places = {self.leaves[place]: place for place in np.flatnonzero(is_detailed[owners]).tolist()}
        """The row of each tensor of the detailed records."""

    def table(self) -> Table:
        return {"records": self._records, **self._tensors(), **self._stacks(), **self._details()}

    def _records(self) -> Table:
        calls, repeats = self._calls, self._side.repeats
        return {
            "name": [call.name for call in calls],
            "nature": pooled(
                (call.kind, call.op, call.is_backward, call.form.source or "", call.form.region) for call in calls
            ),
            "module": pooled([call.module for call in calls]),
            "parent": [call.parent.index if call.parent else -1 for call in calls],
            "forward": [repeats.get(call.forward, call.forward).index if call.forward else -1 for call in calls],
            "recomputed": [call.index for call in repeats],
            "leafCount": self._leaf_counts,
        }

    def _tensors(self) -> Table:
        known: dict[Hashable, int] = {}
        distinct: list[Leaf] = []
        tensor = [-1] * len(self.leaves)
        for leaf, place in self.places.items():
            key = leaf.tensor.origin or (content_of(leaf), leaf.tensor.dtype, leaf.tensor.shape)
            tensor[place] = known.setdefault(key, len(known))
            if len(distinct) < len(known):
                distinct.append(leaf)
        statistics = np.array(list(map(_statistics, distinct)), np.float64).reshape(-1, len(STATISTICS))
        is_odd = ~np.isfinite(statistics).all(axis=1)
        odd = [place for place, leaf in enumerate(distinct) if is_odd[place] or leaf.tensor.nonfinite]
        for place in odd:
            leaf = distinct[place]
            if (sum(nonfinite_counts(leaf.tensor).values()) if leaf.tensor.nonfinite else 0) == leaf.size:
                statistics[place] = math.nan  # they are those of the finite elements, and there are none
        return {
            "leaves": {"path": pooled([leaf.path for leaf in self.leaves]), "tensor": tensor},
            "tensors": {
                "type": pooled([(leaf.tensor.dtype, *leaf.tensor.shape) for leaf in distinct]),
                "value": pooled(map(value_of, distinct))["at"],
                "nonfinite": {place: text for place in odd if (text := _nonfinite(distinct[place]))},
                "masked": {place: _mask(leaf) for place, leaf in enumerate(distinct) if _is_mask(leaf)},
                **{name.lower(): rounded(column, 4) for name, column in zip(STATISTICS, statistics.T)},
            },
        }

    def _stacks(self) -> Table:
        stacks = {id(call.stack): call.stack for call in self._calls if call.stack}
        places = {key: place for place, key in enumerate(stacks)}
        frames: dict[str, int] = {}
        return {
            "stackOf": [places.get(id(call.stack), -1) for call in self._calls],
            "stacks": [[frames.setdefault(str(line), len(frames)) for line in stack] for stack in stacks.values()],
            "frames": list(frames),
        }

    def _details(self) -> Table:
        known: dict[str, int] = {}
        pool: list[Table] = []
        at = [-1] * len(self._calls)
        for call in self._detailed:
            names, subjects = call.arg_names, call.gradient_of
            plain = [(leaf.path, leaf.value) for leaf in call.leaves if not leaf.is_tensor]
            key = repr((call.op, names, subjects, call.settings, call.defaults, plain))
            at[call.index] = known.setdefault(key, len(known))
            if len(pool) < len(known):
                settings = {} if call.is_backward else settings_of(self._side.vocabulary, call)
                pool.append({"argumentNames": names, "gradientOf": subjects, "settings": settings})
        return {"details": {"pool": pool, "at": at}}


def settings_of(vocabulary: Vocabulary, call: Call) -> dict[str, tuple[str, str]]:
    """By canonical name: the call's own name for each argument or setting, and its value as text."""
    settings = vocabulary.settings(call).items()
    return {name: (own.replace("input.", "argument "), _shown(value)) for name, (own, value) in settings}


def pooled(values: Iterable[_Key]) -> Table:
    """A column with few distinct values."""
    pool: dict[_Key, int] = defaultdict(count().__next__)
    at = list(map(pool.__getitem__, values))
    return {"pool": list(pool), "at": at}


def rounded(values: Any, digits: int) -> Array:
    """The significant digits that the page shows; the others would be most of its size."""
    column = np.asarray(values, np.float64)
    with np.errstate(all="ignore"):
        shift = digits - 1 - np.floor(np.log10(np.abs(column)))
        scale = 10.0 ** np.clip(shift, 0, 300)
        return np.where(np.isfinite(shift), np.round(column * scale) / scale, column)


def _is_mask(leaf: Leaf) -> bool:
    return is_masked(leaf) and leaf.nonfinite <= {"neginf"}


def _statistics(leaf: Leaf) -> tuple[float | None, ...]:
    rest = leaf.tensor.masked
    return (rest.max, rest.min, rest.mean, rest.norm) if rest and _is_mask(leaf) else leaf.statistics


def _mask(leaf: Leaf) -> tuple[str, int | None]:
    """The fill value, and how many elements have it; None if the dump has no statistics of the others."""
    rest = leaf.tensor.masked
    return number(leaf.tensor.min or 0.0, 3), rest.fills if rest else None


def _nonfinite(leaf: Leaf) -> str:
    names = {"nan": "NaN", "posinf": "+Inf", "neginf": "−Inf"}
    counts = nonfinite_counts(leaf.tensor).items()
    return ", ".join(f"{many:,} {names[kind]}" if leaf.tensor.nonfinite else names[kind] for kind, many in counts)


def _shown(value: Any) -> str:
    if isinstance(value, float) and math.isfinite(value):
        return repr(float(f"{value:.7g}"))  # one framework may hold a setting in float32
    text = repr(value)
    return text if len(text) <= 200 else text[:200] + "…"
