"""Which calls are recorded: the options `scope`, `list` and `risk_level`."""

from msprobe_core.dump.names import other_direction
from msprobe_core.errors import did_you_mean
from msprobe_core.ops.risk import is_selected
from msprobe_core.record.backend import Api
from msprobe_core.record.config import Config


class RecordedScope:
    """Decides call by call, and remembers which options never matched."""

    def __init__(self, config: Config) -> None:
        self._bounds = config.options.scope
        self._words = config.options.list
        self._risk = "ALL" if self._bounds or self._words else config.risk_level
        self.selects_all = not (self._bounds or self._words) and self._risk == "ALL"
        self.reaches_backward = any("backward" in name.split(".")[-2:] for name in self._bounds)
        """Whether `scope` ends in the backward pass. If not, the calls in it bring their own backward records."""
        self._matched: set[str] = set()
        self._seen: set[str] = set()
        self._inside = False

    def begin_step(self) -> None:
        self._inside = False

    def is_listed(self, name: str) -> bool:
        """Whether `list` names the call, in either direction."""
        if not self._words:
            return True
        self._seen.add(name)
        both = f"{name}\n{other_direction(name, 'backward')}"
        matches = [word for word in self._words if word in both]
        self._matched.update(matches)
        return bool(matches)

    def is_risky(self, api: Api) -> bool:
        return is_selected(self._risk, api.prefix, api.name)

    def enter(self, name: str) -> bool:
        """Note that a call begins, and say whether it lies within `scope`."""
        if not self._bounds:
            return True
        self._seen.add(name)
        if name in self._bounds:
            self._matched.add(name)
            self._inside = self._inside or name == self._bounds[0]
        return self._inside

    def leave(self, name: str) -> None:
        if self._bounds and name == self._bounds[1]:
            self._inside = False

    def complaints(self) -> list[str]:
        """A sentence for each option that matched nothing."""
        parts = {part for name in self._seen for part in name.split(".")}
        return [
            f"{key} entry {word!r} matched no call.{did_you_mean(word, self._seen | parts, limit=3)}"
            for key, words in (("`scope`", self._bounds), ("`list`", self._words))
            for word in words
            if word not in self._matched
        ]
