"""Number the tokens that both runs have, and say where each run put them."""

from dataclasses import dataclass, replace

import numpy as np

from msprobe_core.compare.align.match.equal_steps import reassign_equal_steps
from msprobe_core.compare.align.match.heads import chosen_rows
from msprobe_core.compare.align.match.leftovers import Leftovers, have_parted
from msprobe_core.compare.align.match.streams import NONE, Stream
from msprobe_core.compare.align.match.symbols import symbols_of
from msprobe_core.compare.align.match.tiling import tile
from msprobe_core.compare.align.structure.batches import Batch
from msprobe_core.compare.align.structure.run import Module, Pieces, Run
from msprobe_core.compare.align.structure.tokens import Tokens, read_tokens
from msprobe_core.numerics.dtypes import Array


@dataclass(frozen=True)
class Arrangement:
    """How one run holds the common tokens. Each array but the grids has an item for each of them."""

    grids: dict[Batch, Array]
    """For each row and column of a batch, the token's number, or NONE."""
    batch: Array
    """The index of its batch."""
    column: Array
    given: Array
    """The position that the run gave it, or NONE."""
    is_padded: Array
    """Whether a row of its sequence holds padding: masked tokens, or one token over and over at an end."""
    is_unmasked: Array
    """Whether some of that padding is not masked."""
    is_packed: Array
    """Whether its sequence begins after another one, in the same row."""
    follows_cache: Array
    """Whether its sequence began in an earlier batch, or with a prefix that the run had cached."""
    is_step: Array
    """Whether it was fed alone, as decoding does."""
    ends: dict[Batch, Array]
    """The last token of each sequence in a batch, in order."""
    chosen: dict[Batch, Array]
    """The tokens for which a batch has logits, where it is known that those are not all."""
    steps: int
    """How many tokens were fed one at a time."""
    position_taker: Module | None
    leftovers: Leftovers


@dataclass(frozen=True)
class TokenMap:
    target: Arrangement
    golden: Arrangement
    sequence: Array
    position: Array
    """Each token's place in its sequence."""
    symbol: Array
    """Equal for equal tokens."""
    unit: str
    """`token` or `sample`."""

    @property
    def count(self) -> int:
        return len(self.position)

    @property
    def is_scrambled(self) -> bool:
        """Whether a row of the target has a sequence's tokens out of order, and no positions that put that right."""
        for grid in self.target.grids.values():
            for numbers in (row[row != NONE] for row in grid):
                turns = (np.diff(self.sequence[numbers]) == 0) & (np.diff(self.position[numbers]) < 0)
                if turns.any() and not np.array_equal(np.diff(self.target.given[numbers]) < 0, turns):
                    return True
        return False

    @property
    def is_complete(self) -> bool:
        ours, theirs = self.target.leftovers, self.golden.leftovers
        return bool(self.count) and (have_parted(ours, theirs) or not (ours.missing or theirs.missing))

    @property
    def is_identity(self) -> bool:
        """Whether both runs have the same tokens in the same places."""
        ours, theirs = (list(side.grids.values()) for side in (self.target, self.golden))
        return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))


def map_tokens(target: Run, golden: Run, outputs: list[tuple[Pieces, Pieces]]) -> TokenMap:
    """Inputs have the batch on their first axis, unless tokens are missing so and none are with the axes exchanged.

    Reversed sequences would then pass for a batch in another order. So the shapes must speak for it too: they differ,
    and agree in the length of the sequences. `outputs` are those of the layers that both runs have.
    """
    usual = _map_tokens(outputs, read_tokens(target, False), read_tokens(golden, False))
    ours, theirs = ({grid.shape for grid in side.grids.values()} for side in (usual.target, usual.golden))
    ways = [
        way
        for way in ((True, True), (True, False), (False, True))
        if not usual.is_complete and ours != theirs
        if {shape[not way[0]] for shape in ours} == {shape[not way[1]] for shape in theirs}
    ]
    others = (_map_tokens(outputs, *map(read_tokens, (target, golden), way)) for way in ways)
    best = next((found for found in others if found.is_complete), usual)
    sides = [
        replace(side, chosen=chosen_rows(run, side.grids, side.ends))
        for run, side in ((target, best.target), (golden, best.golden))
    ]
    return replace(best, target=sides[0], golden=sides[1])


def _map_tokens(outputs: list[tuple[Pieces, Pieces]], *sides: tuple[list[Tokens], Module | None]) -> TokenMap:
    (batches, taker), (other_batches, other_taker) = sides
    symbols = symbols_of(batches, other_batches)
    ours, theirs = Stream(batches, symbols[: len(batches)]), Stream(other_batches, symbols[len(batches) :])
    tile(ours, theirs)
    reassign_equal_steps(ours, theirs, outputs)
    reassign_equal_steps(theirs, ours, [(other, own) for own, other in outputs])
    there = np.flatnonzero(theirs.partner != NONE)
    there = there[np.lexsort((theirs.column[there], theirs.row[there], theirs.batch[there]))]
    here = theirs.partner[there]
    first, position = _chains(_previous(ours, here, theirs, there))
    sequence = np.unique(first, return_inverse=True)[1]
    unit = (
        "token"
        if any(other_batch.are_ids or other_batch.real.shape[1] > 1 for other_batch in other_batches)
        else "sample"
    )
    target, golden = _arrangement(ours, here, first, taker), _arrangement(theirs, there, first, other_taker)
    for side, places, other in ((target, here, golden), (golden, there, target)):
        for place, length in side.leftovers.cached.items():
            goes_on = first == first[places == place]
            position[goes_on] += length
            other.follows_cache[goes_on] = True
    return TokenMap(target, golden, sequence, position, theirs.symbol[there], unit)


def _previous(ours: Stream, here: Array, theirs: Stream, there: Array) -> Array:
    """The number of the token before each in its sequence. The golden run says where sequences begin."""
    before = []
    for stream, places in ((ours, here), (theirs, there)):
        numbers = np.full(len(stream.symbol), NONE)
        numbers[places] = np.arange(len(places))
        before.append(numbers[places - 1])
    begins = theirs.is_boundary[there] & ~theirs.is_step[there] & (theirs.position[there] < 1)
    by_target = theirs.is_boundary[there] & ~ours.is_boundary[here]
    return np.where(begins, NONE, np.where(by_target, *before))


def _chains(previous: Array) -> tuple[Array, Array]:
    """The first token of each token's sequence, and its distance from that."""
    first, distance = np.where(previous == NONE, np.arange(len(previous)), previous), (previous != NONE).astype(int)
    for _ in range(len(previous).bit_length()):
        first, distance = first[first], distance + distance[first]
    return first, distance


def _arrangement(stream: Stream, places: Array, first: Array, taker: Module | None) -> Arrangement:
    batch, row, column, count = stream.batch[places], stream.row[places], stream.column[places], len(places)
    grids, ends = {}, {}
    padded, unmasked, packed = np.zeros((3, count), bool)
    leftovers = Leftovers.of(stream)
    is_filler = stream.is_free & np.isin(stream.symbol, list(leftovers.padding))
    order = np.argsort(batch, kind="stable")
    by_batch = np.split(order, np.searchsorted(batch[order], range(1, len(stream.batches))))
    for index, (tokens, numbers) in enumerate(zip(stream.batches, by_batch)):
        grid = grids[tokens.batch] = np.full(tokens.real.shape, NONE)
        grid[row[numbers], column[numbers]] = numbers
        found = grid != NONE
        has_filler = np.isin(row[numbers], stream.row[is_filler & (stream.batch == index)])
        padded[first[numbers[has_filler | ~tokens.real.all(1)[row[numbers]]]]] = True
        unmasked[first[numbers[has_filler]]] = True
        packed[numbers] = (found.cumsum(1) > 1)[row[numbers], column[numbers]]
        flat = grid[found]
        goes_on = (first[flat[1:]] == first[flat[:-1]]) & (row[flat[1:]] == row[flat[:-1]])
        ends[tokens.batch] = flat[np.append(~goes_on, True)[: len(flat)]]
    time, replica = stream.time[places], np.array([entry.batch.replica for entry in stream.batches])[batch]
    return Arrangement(
        grids=grids,
        batch=batch,
        column=column,
        given=stream.position[places],
        is_padded=padded[first],
        is_unmasked=unmasked[first],
        is_packed=packed[first],
        follows_cache=(time > time[first]) & (replica == replica[first]),
        is_step=stream.is_step[places],
        ends=ends,
        chosen={},
        steps=int(stream.is_step[places].sum())
        or sum(len(grid) for grid in list(grids.values())[1:] if grid.shape[1] == 1),
        position_taker=taker,
        leftovers=leftovers,
    )
