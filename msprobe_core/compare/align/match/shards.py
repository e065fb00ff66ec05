"""Which rank holds which shard of a tensor: from DTensor's placements, else from the shapes of both runs' pieces."""

from functools import lru_cache
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

from msprobe_core.compare.align.structure.pieces import Piece
from msprobe_core.compare.align.structure.run import Coordinates


class Split(NamedTuple):
    """A way to lay pieces side by side along one axis."""

    shards: tuple[int, ...]
    """For each piece, the number of its shard."""
    sizes: tuple[int, ...]
    """Of each shard."""
    fits: bool
    """Whether the pieces of each shard are copies, and no others are."""

    @property
    def offsets(self) -> list[int]:
        starts = [0, *accumulate(self.sizes)]
        return [starts[shard] for shard in self.shards]


@lru_cache(maxsize=1024)
def splits(holders: tuple[Coordinates, ...], sizes: tuple[int, ...], classes: tuple[int, ...]) -> list[Split]:
    """Shards go in the order of the ranks: within a replica, between replicas, or both. The first has one shard."""
    replica, tensor = (np.unique(axis, return_inverse=True)[1] for axis in zip(*holders))
    replicas, tensors = replica.max() + 1, tensor.max() + 1
    ways = [
        way
        for index, count in ((tensor, tensors), (replica, replicas))
        for shards in range(1, count + 1)
        if count % shards == 0
        for way in (index * shards // count, index % shards)
    ]
    found = []
    for way in dict.fromkeys(tuple(way.tolist()) for way in (*ways, tensor * replicas + replica)):
        size_of = dict(zip(way, sizes))
        if [size_of[shard] for shard in way] == list(sizes) and max(way) < len(size_of):
            fits = len(set(zip(way, classes))) == len(size_of) == len(set(classes))
            found.append(Split(way, tuple(size_of[shard] for shard in range(len(size_of))), fits))
    return found


def common_split(ours: list[Split], theirs: list[Split]) -> tuple[Split, Split] | None:
    """The splits that make wholes of one size. Pieces of equal size are shards only if both runs divide alike."""
    pairs = [(own, other) for own, other in product(ours, theirs) if sum(own.sizes) == sum(other.sizes)]
    if pairs and len(pairs[0][0].sizes) == len(pairs[0][1].sizes) == 1:
        return next(((own, other) for own, other in pairs if own.fits and other.fits), pairs[0])
    return min(pairs, key=lambda pair: (-pair[0].fits - pair[1].fits, sum(pair[0].sizes)), default=None)


class Placement(NamedTuple):
    """Where a piece lies in the tensor that its rank sees. For an ordinary tensor, it is all of that."""

    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    term: tuple[int, ...] = ()
    """Pieces that differ only in this are partial sums."""
    factor: float = 1.0


def placement_of(piece: Piece) -> Placement:
    tensor = piece.tensor
    mesh = np.atleast_1d(tensor.device_mesh or 0)
    if not tensor.placements or tensor.global_shape is None or piece.rank not in mesh:
        return Placement(piece.shape, (0,) * len(piece.shape))
    offsets, sizes = [0] * len(tensor.global_shape), list(tensor.global_shape)
    term, factor = [], 1.0
    kinds = [next(iter(placement.items())) for placement in tensor.placements]
    axes = zip(kinds, np.argwhere(mesh == piece.rank)[0].tolist(), mesh.shape)
    # FSDP's strided shards divide what tensor parallelism has left.
    for (kind, settings), index, count in sorted(axes, key=lambda axis: "Strided" in axis[0][0]):
        if "Shard" in kind:
            axis = settings["dim"]
            chunk = -(-sizes[axis] // count)
            start = min(index * chunk, sizes[axis])
            offsets[axis], sizes[axis] = offsets[axis] + start, min(chunk, sizes[axis] - start)
        elif "Partial" in kind:
            term.append(index)
            factor /= count if settings.get("reduce_op") == "avg" else 1
    return Placement(tensor.global_shape, tuple(offsets), tuple(term), factor)
