"""The rows of compare_result.csv: each value of the target run, with its golden partner."""

from collections.abc import Iterator, Mapping, Sequence

from msprobe_core.compare.pair.mapping.row_names import leaves_by_row
from msprobe_core.compare.pair.pairing import Pairing
from msprobe_core.dump.records import Call, Leaf, walk

Row = tuple[Leaf, Leaf | None]
Outline = list[tuple[str, list[str]]]
"""Each record's name, and the section of each of its rows."""

_BATCH = 512  # records whose rows are handled together


class TableRows:
    def __init__(self, pairing: Pairing, mapped: Mapping[str, str | None]) -> None:
        """`mapped` may pair rows of calls that are not partners."""
        self.pairing = pairing
        theirs = leaves_by_row(pairing.golden) if mapped else {}
        self._mapped = {row: theirs[other] for row, other in mapped.items() if other}

    def batches(self) -> Iterator[list[Row]]:
        calls = self.pairing.target.dump.listed
        for start in range(0, len(calls), _BATCH):
            rows: list[Row] = []
            for call in calls[start : start + _BATCH]:
                rows += self._of(call)
            yield rows

    def outline(self) -> Outline:
        return [(call.name, [leaf.section for leaf in _shown(call)]) for call in self.pairing.target.dump.listed]

    def _of(self, call: Call) -> Sequence[Row]:
        other = self.pairing.partner.get(call)
        pairs = [] if other is None else self.pairing.leaves(call)
        if len(pairs) == len(call.leaves) and not call.has_nulls:
            return pairs
        partners = dict(pairs)
        nulls = {leaf.path: leaf for leaf in _shown(other) if is_null(leaf)} if other and call.has_nulls else {}
        return [
            (leaf, nulls.get(leaf.path) if is_null(leaf) else partners.get(leaf) or self._mapped.get(leaf.row))
            for leaf in _shown(call)
        ]


def is_null(leaf: Leaf) -> bool:
    return not leaf.is_tensor and leaf.plain is None


def _shown(call: Call) -> Sequence[Leaf]:
    """A record's leaves, and among them one for each argument or result that is null."""
    if not call.has_nulls or call.kind == "parameters_grad":
        return call.leaves
    shown: list[Leaf] = []
    taken = passed = 0
    for section, root, node in call.parts():
        for path, item in walk(node, "input" if section == "kwargs" else root):
            passed += item is not None
            if section in ("input", "kwargs", "output") and item is None:
                shown.append(Leaf(call, path.partition(".")[0], path, is_tensor=False))
            elif section in ("input", "kwargs", "output"):
                shown += call.leaves[taken:passed]
                taken = passed
    return [*shown, *call.leaves[taken:]]
