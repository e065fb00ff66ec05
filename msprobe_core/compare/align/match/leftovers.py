"""The tokens that only one run has: which are harmless, and which mean that the runs did other work."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from msprobe_core.compare.align.match.streams import NONE, Stream
from msprobe_core.numerics.dtypes import Array


@dataclass
class Leftovers:
    """Counts of tokens. Masked ones are not among them."""

    steps: Counter[int] = field(default_factory=Counter)
    """Tokens that decoding fed, by symbol."""
    endings: int = 0
    """The rest of segments that begin alike."""
    padding: Counter[int] = field(default_factory=Counter)
    """What no mask covers, but is one symbol at an end of a segment."""
    last: Counter[int] = field(default_factory=Counter)
    """Endings of one token. The last token of a generated text is never fed to the model."""
    last_steps: int = 0
    others: int = 0
    repeated: int = 0
    """Those of segments that the run also has in another pass, where they were compared."""
    cached: dict[int, int] = field(default_factory=dict)
    """The lengths of beginnings that were compared in another sequence, by the place of the token after each.

    An engine that caches prefixes computes them once.
    """

    @classmethod
    def of(cls, stream: Stream) -> "Leftovers":
        left, free = cls(), stream.is_free
        segments = list(stream.segments()) if free.any() else []
        is_compared = _finder_of_beginnings(stream, [segment for segment in segments if not free[segment.start]])
        for segment in segments:
            symbols, unmatched = stream.symbol[segment], free[segment]
            if not unmatched.any():
                continue
            if stream.is_step[segment.start]:
                left.steps[symbols[0]] += 1
                left.last_steps += int(stream.partner[segment.start - 1] != NONE and stream.is_gap[segment.stop])
            elif not unmatched.all():
                first, last = np.flatnonzero(~unmatched)[[0, -1]]
                if len(np.unique(symbols[:first])) > 1 and is_compared(symbols[:first]):
                    left.cached[segment.start + first] = first
                else:
                    left.others += left._unless_padding(symbols[:first])
                left.others += int(unmatched[first:last].sum())
                if last + 2 == len(symbols):
                    left.last[symbols[-1]] += 1
                else:
                    left.endings += left._unless_padding(symbols[last + 1 :])
            elif is_compared(symbols):
                left.repeated += len(symbols)
            elif stream.batches[stream.batch[segment.start]].are_ids:
                left.others += left._unless_padding(symbols)
            else:
                left.others += len(symbols)
        return left

    @property
    def generated(self) -> int:
        """The steps, unless all feed one symbol: finished sequences are fed padding."""
        return self.steps.total() - self.last_steps if len(self.steps) > 1 else 0

    @property
    def missing(self) -> int:
        padding = self.padding.total() if len(self.padding) > 1 else 0
        return self.generated + self.endings + self.others + padding

    def _unless_padding(self, symbols: Array) -> int:
        if len(np.unique(symbols)) > 1:
            return len(symbols)
        self.padding.update(symbols.tolist())
        return 0


def _finder_of_beginnings(stream: Stream, segments: list[slice]) -> Callable[[Array], bool]:
    """Tells whether one of the segments begins with some symbols."""
    texts: dict[int, list[bytes]] = {}
    for segment in segments:
        texts.setdefault(stream.symbol[segment.start], []).append(stream.symbol[segment].tobytes())
    return lambda symbols: any(text.startswith(symbols.tobytes()) for text in texts.get(symbols[0], ()))


def have_parted(ours: Leftovers, theirs: Leftovers) -> bool:
    """Whether the runs agree on their prompts, and both go on after some point with tokens of their own."""
    return any(
        side.steps and not side.endings and (other.endings or other.steps)
        for side, other in ((ours, theirs), (theirs, ours))
    ) and not (ours.others or theirs.others)
