"""The lines of one section of dump.json, and their index.

Encoding a record whole and finding its parts in C takes a fifth of the time in which Python can join encoded parts.
"""

from collections import defaultdict
from itertools import count

from msprobe_core.dump.index import BETWEEN_LINES, Columns, Stretch

try:
    from msprobe_core.dump import _scanner
except ImportError:
    _scanner = None  # type: ignore[assignment]

_STRETCH = 256  # lines; counted, so that two runs of one program have the same stretches
_MOST_REMEMBERED = 1 << 15  # forms, and tensors; one that is forgotten is numbered again


class Tape:
    def __init__(self, is_indexed: bool) -> None:
        self.texts: list[bytes] = []
        self.stretches: list[Stretch] | None = [] if is_indexed and _scanner is not None else None
        """One for each of `texts`, unless there is no index."""
        self._open: list[bytes] = []
        self._lines = 0
        self._forms, self._tensors = _Numbering(), _Numbering()

    def add(self, text: bytes, lines: int) -> None:
        self._open.append(text)
        self._lines += lines
        if self._lines >= _STRETCH:
            self.end_stretch()

    def end_stretch(self) -> None:
        text, self._open, self._lines = BETWEEN_LINES.join(self._open), [], 0
        if not text:
            return
        self.texts.append(text)
        if self.stretches is None or (parts := _scanner.scan(text)) is None:
            self.stretches = None
            return
        heads, forms, counts, tensors, starts = parts
        form_numbers, new_forms = self._forms.numbers(forms)
        tensor_numbers, new_tensors = self._tensors.numbers(tensors)
        columns = Columns(
            forms=form_numbers,
            tensors=tensor_numbers,
            tensor_counts=[counts[place] for place in new_forms],
            tensor_starts=[starts[place] for place in new_tensors],
            tensor_lengths=[len(tensors[place]) for place in new_tensors],
        )
        self.stretches.append(Stretch.of(text, heads, columns))


class _Numbering:
    """Numbers texts in the order in which they first appear."""

    def __init__(self) -> None:
        self._known: defaultdict[bytes, int] = defaultdict(count().__next__)
        self._next = 0

    def numbers(self, texts: list[bytes]) -> tuple[list[int], list[int]]:
        """Also returns the places of the new ones."""
        if len(self._known) > _MOST_REMEMBERED:
            self._known.clear()
        numbers, places = list(map(self._known.__getitem__, texts)), []
        for place, number in enumerate(numbers):
            if number == self._next:
                self._next += 1
                places.append(place)
        return numbers, places
