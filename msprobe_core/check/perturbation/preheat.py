"""Learn, in the first steps, how much each op may change without being wrong."""

from collections import Counter, defaultdict

from msprobe_core.check.perturbation.changes import usual_limit

_FIRST_LIMIT = 2.05
Key = tuple[str, str]
"""The op and the dtype."""


class Preheat:
    """A sampled call whose result the CPU confirms shows a harmless ratio; one that it contradicts, a harmful one."""

    def __init__(self, steps: int, samples: int) -> None:
        self.steps_left = steps + 1
        self._samples_a_step = -(-samples // steps)
        self._most_samples = samples
        self._in_step: Counter[Key] = Counter()
        self._samples: defaultdict[Key, list[tuple[float, bool]]] = defaultdict(list)

    def begin_step(self) -> None:
        self.steps_left = max(self.steps_left - 1, 0)
        self._in_step.clear()

    def wants(self, key: Key) -> bool:
        has_room = len(self._samples[key]) < self._most_samples and self._in_step[key] < self._samples_a_step
        return self.steps_left > 0 and has_room

    def add(self, key: Key, ratio: float, confirmed: bool) -> None:
        self._in_step[key] += 1
        self._samples[key].append((ratio, confirmed))

    def limit(self, key: Key) -> float:
        usual, samples = usual_limit(key[1]), self._samples[key]
        harmful = min((ratio for ratio, confirmed in samples if not confirmed), default=None)
        if harmful is not None:
            return max(usual, min((1 + harmful) / 2, _FIRST_LIMIT))
        if self.steps_left:
            return _FIRST_LIMIT
        # Twice the largest harmless change, since the calls to come are more than those sampled.
        return min(max([usual, *(2 * ratio - 1 for ratio, _ in samples)]), _FIRST_LIMIT)
