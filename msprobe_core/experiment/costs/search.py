"""Choose the modules to keep. Estimates propose, and runs decide. Errors are taken to add in squares."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

from msprobe_core.report.precision_plan import PlanStep

Kept = frozenset[str]

_RIVALS = 6  # the modules that are tried for one place in the plan
_SINGLE_STEPS = 8  # while the plan lacks more modules than this, it takes a quarter of them at once
_MOST_MISSES = 8  # kept modules that prove to be needed, before the others are taken to be so
_LEAST_BELIEF = 0.25  # the share of an estimate that stands if a run shows less: errors may cancel by chance


class Keepable(NamedTuple):
    weights: Mapping[int, int]
    """The bytes of each golden tensor inside the module, by id: a tied one counts once."""
    gain: float | None
    """The estimated square of the error that keeping it removes. None if only a run can tell.

    With 0 it is kept only to mend an overflow.
    """


def is_inside(path: str, outer: str) -> bool:
    """A module is inside itself."""
    return not outer or f"{path}.".startswith(f"{outer}.")


def outermost(paths: Collection[str]) -> Kept:
    def is_covered(path: str) -> bool:
        return any(path[:place] in paths for place, letter in enumerate(path) if letter == ".")

    return frozenset([""] if "" in paths else (path for path in paths if not is_covered(path)))


class PlanSearch:
    def __init__(
        self,
        modules: Mapping[str, Keepable],
        run: Callable[[Kept], float],
        overflow: Callable[[Kept], str],
        limit: float,
    ) -> None:
        """`modules` holds the root. `run` gives the error with some kept, and `overflow` where Inf arises."""
        self._modules, self._run, self._overflow, self._limit = modules, run, overflow, limit
        self._errors: dict[Kept, float] = {frozenset([""]): 0.0}
        self._measured: dict[str, float] = {}
        """The gain that each module had when it was last tried."""

    def steps(self) -> list[PlanStep]:
        groups: list[list[str]] = [[]]
        kept: Kept = frozenset()
        while self._error(kept) > self._limit:
            groups.append(self._next(kept, len(groups)) if self._error(kept) < math.inf else [self._mending(kept)])
            kept = outermost(kept.union(groups[-1]))
        kept = self._pruned(kept)
        groups = [[], *filter(None, ([path for path in group if path in kept] for group in groups))]
        steps, so_far = [], frozenset[str]()
        for group in groups:
            so_far = so_far.union(group)
            error = self._error(so_far)
            steps.append(PlanStep(group, self.size(so_far), error if error < math.inf else None))
        return steps

    def size(self, paths: Iterable[str]) -> int:
        return sum({key: size for path in paths for key, size in self._modules[path].weights.items()}.values())

    def _error(self, kept: Kept) -> float:
        if kept not in self._errors:
            self._errors[kept] = self._run(kept)
        return self._errors[kept]

    def _mending(self, kept: Kept) -> str:
        """The smallest module around an overflow that is not kept yet."""
        place = self._overflow(kept)
        return max((path for path in self._open(kept) if is_inside(place, path)), key=len, default="")

    def _open(self, kept: Kept) -> list[str]:
        return [path for path in self._modules if path and not any(is_inside(path, outer) for outer in kept)]

    def _next(self, kept: Kept, step: int) -> list[str]:
        paths = [path for path in self._open(kept) if self._modules[path].gain != 0]
        if not paths:
            return [""]
        for path in paths:
            if self._modules[path].gain is None and path not in self._measured:
                self._try(path, kept)
        held = {key for path in kept for key in self._modules[path].weights}
        costs = {
            path: 1 + sum(size for key, size in self._modules[path].weights.items() if key not in held)
            for path in paths
        }
        gains = {path: self._gain(path, kept) for path in paths}
        # The estimates are scaled to the error that is left, which the worst batch or a saturation may have changed.
        square, needed = self._error(kept) ** 2, self._error(kept) ** 2 - self._limit**2
        scale = square / (sum(gains[path] for path in outermost(gains)) or square)
        gains = {path: gain * scale for path, gain in gains.items()}

        def worth(path: str) -> float:
            return min(gains[path], needed) / costs[path]

        paths.sort(key=worth, reverse=True)
        lacking = 1 + sum(total < needed for total in accumulate(gains[path] for path in paths))
        if lacking > _SINGLE_STEPS or step > 3 * _SINGLE_STEPS:
            return paths[: max(lacking // 4, step // _SINGLE_STEPS)]
        for path in paths[:_RIVALS]:
            gain = self._try(path, kept)
            is_last = gain >= needed
            gains[path] = gain if is_last else max(gain, _LEAST_BELIEF * min(gains[path], needed))
        return [max(paths[:_RIVALS], key=worth)]

    def _try(self, path: str, kept: Kept) -> float:
        self._measured[path] = self._error(kept) ** 2 - self._error(outermost(kept | {path})) ** 2
        return self._measured[path]

    def _gain(self, path: str, kept: Kept) -> float:
        inner = (self._modules[other].gain or 0.0 for other in kept if other != path and is_inside(other, path))
        estimate = max((self._modules[path].gain or 0.0) - sum(inner), 0.0)
        return max(self._measured.get(path, estimate), _LEAST_BELIEF * estimate)

    def _pruned(self, kept: Kept) -> Kept:
        """A late, large module may have made earlier ones needless."""
        spare = sorted(sorted(kept), key=lambda path: self._gain(path, kept) / (1 + self.size([path])))
        count, misses = max(len(spare) // 2, 1), 0
        while spare and misses < _MOST_MISSES:
            if self._error(fewer := kept.difference(spare[:count])) <= self._limit:
                kept, spare = fewer, spare[count:]
            elif count > 1:
                count //= 2
            else:
                spare, misses = spare[1:], misses + 1
        return kept
