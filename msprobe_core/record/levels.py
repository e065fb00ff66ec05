"""What a level records, and which of that stands in the dump's `data`.

The level chooses `data`, as in mindstudio-probe. What the diagnosis needs beyond that is recorded as extra frames: the
modules at level L1, and at level L0 the ops outside every module.
"""

from dataclasses import dataclass

from msprobe_core.dump.schema import Content
from msprobe_core.record.collectors import Collector


@dataclass(frozen=True)
class Level:
    name: str
    has_extra_frames: bool

    @classmethod
    def of(cls, collector: Collector) -> "Level":
        """A user who has named the calls, or the part of each tensor, gets only those."""
        config = collector.context.config
        is_narrowed = bool(config.options.scope or config.options.list) or collector.context.slicer.is_needed
        is_of_calls = config.level in ("L0", "L1", "mix")
        return cls(config.level, is_of_calls and collector.wants_extra_frames and not is_narrowed)

    @property
    def lists_modules(self) -> bool:
        return self.name != "L1"

    @property
    def lists_ops(self) -> bool:
        return self.name != "L0"

    @property
    def reads_modules(self) -> bool:
        return self.lists_modules or self.has_extra_frames

    @property
    def observes_ops(self) -> bool:
        return self.lists_ops or self.has_extra_frames

    def contents(self) -> list[Content]:
        """For the header's `holds`."""
        found: dict[Content, bool] = {
            "modules": self.reads_modules,
            "inner_ops": self.lists_ops,
            "outer_ops": self.observes_ops,
            "accumulated_gradients": self.has_extra_frames,
        }
        return [content for content, is_held in found.items() if is_held]
