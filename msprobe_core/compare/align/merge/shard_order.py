"""Whether a tensor's shards would fit in another order than that of their ranks. That is a fault, never a layout."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from msprobe_core.compare.align.match.row_order import SAME_WEIGHTS
from msprobe_core.compare.align.merge.assembly import Assembly, Pair, relative_error

_MOST_EXCHANGED = 8  # shards, between any two of which an exchange is tried


def has_misordered_shards(pair: Pair) -> bool:
    return any(
        relative_error(reordered.sketch, other.sketch) < SAME_WEIGHTS
        for side, other in ((pair.target, pair.golden), (pair.golden, pair.target))
        for _, reordered in reorderings(side)
    )


def reorderings(side: Assembly) -> Iterator[tuple[tuple[int, ...], Assembly]]:
    """The place that each shard goes to, and the tensor with its shards there."""
    shares = side.versions[0]
    columns = sorted({share.column for share in shares})
    if len({share.piece.shape[-1:] for share in shares}) > 1:
        return
    for order in orders(len(columns)):
        moved = dict(zip(columns, (columns[at] for at in order)))
        versions = [[share._replace(column=moved[share.column]) for share in version] for version in side.versions]
        yield order, replace(side, versions=versions)
    if len(columns) == len({len(share.rows) for share in shares}) == 1:
        for order in orders(len(shares)):
            versions = [
                [share._replace(rows=version[at].rows) for share, at in zip(version, order)]
                for version in side.versions
            ]
            yield order, replace(side, versions=versions)


def orders(count: int) -> list[tuple[int, ...]]:
    """Reversed, rotated, or with two exchanged."""
    straight = tuple(range(count))
    found = [straight[::-1], straight[1:] + straight[:1], straight[-1:] + straight[:-1]]
    for first, second in combinations(straight[:_MOST_EXCHANGED], 2):
        found.append(tuple({first: second, second: first}.get(at, at) for at in straight))
    return [order for order in dict.fromkeys(found) if order != straight]
