"""Tokens are matched rightly however two runs deal, pad, pack and chunk the same sequences."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from msprobe_core.compare.align.match.leftovers import Leftovers, have_parted
from msprobe_core.compare.align.match.streams import NONE, Stream
from msprobe_core.compare.align.match.symbols import symbols_of
from msprobe_core.compare.align.match.tiling import tile
from msprobe_core.compare.align.structure.batches import Batch
from msprobe_core.compare.align.structure.tokens import Tokens

PAD = (0, NONE, 0)


def texts_of(random, vocabulary=1000):
    """Each token is its id, its identity and its position. The texts begin alike, and then differ."""
    lengths = random.integers(4, 12, random.integers(1, 7))
    ids = [[1, 2, 3 + number, *random.integers(10, vocabulary, length)] for number, length in enumerate(lengths)]
    return [[(one, 100 * number + at, at) for at, one in enumerate(text)] for number, text in enumerate(ids)]


def padded(texts, left):
    width = max(map(len, texts))
    return [[PAD] * (width - len(text)) + text if left else text + [PAD] * (width - len(text)) for text in texts]


def arrange(texts, way, random):
    """For each replica, its batches."""
    texts = [texts[at] for at in random.permutation(len(texts))]
    if way == "dealt":
        return [[[text] for text in texts[replica::2]] for replica in range(min(2, len(texts)))]
    if way == "packed":
        return [[[[token for text in texts for token in text]]]]
    if way == "decoded":
        rows = padded(texts, left=True)
        return [[[row[:-3] for row in rows], *([[row[at]] for row in rows] for at in (-3, -2, -1))]]
    if way == "served":
        steps = [[token for text in texts for token in text[:4]]]
        steps += [[text[at] for text in texts if at < len(text)] for at in range(4, max(map(len, texts)))]
        return [[[step] for step in steps]]
    return [[padded(texts, left=way == "left")]]


def streams(*runs):
    sides, truths = [], []
    for run in runs:
        grids = [
            (Batch(replica, time), np.array(rows)) for replica, own in enumerate(run) for time, rows in enumerate(own)
        ]
        sides.append([Tokens(batch, grid[..., 0], grid[..., 1] != NONE, grid[..., 2]) for batch, grid in grids])
        truths.append([grid[..., 1] for _, grid in grids])
    symbols = symbols_of(*sides)
    ours, theirs = Stream(sides[0], symbols[: len(sides[0])]), Stream(sides[1], symbols[len(sides[0]) :])
    tile(ours, theirs)
    return ours, theirs, truths


def identities(stream, truth, places):
    return [truth[stream.batch[at]][stream.row[at], stream.column[at]] for at in places]


WHOLE = ["right", "left", "dealt", "packed"]


@given(st.integers(0, 10**6), st.sampled_from([*WHOLE, "decoded", "served"]), st.sampled_from(WHOLE), st.booleans())
def test_every_token_finds_itself(seed, way, other_way, swapped):
    random = np.random.default_rng(seed)
    texts = texts_of(random, 10**6)
    runs = [arrange(texts, one, random) for one in (way, other_way)]
    ours, theirs, truths = streams(*runs[:: -1 if swapped else 1])
    places = np.flatnonzero(~ours.is_gap)
    assert (ours.partner[places] != NONE).all()
    assert identities(ours, truths[0], places) == identities(theirs, truths[1], ours.partner[places])


@given(st.integers(0, 10**6), st.sampled_from(WHOLE), st.sampled_from(WHOLE))
def test_a_missing_sequence_takes_no_tokens_from_the_others(seed, way, other_way):
    random = np.random.default_rng(seed)
    texts = texts_of(random)
    extra = [(one, 900 + at, at) for at, one in enumerate([1, 2, 9, *range(20, 35)])]
    ours, theirs, _ = streams(arrange(texts, way, random), arrange([*texts, extra], other_way, random))
    assert (Leftovers.of(ours).missing, Leftovers.of(theirs).missing) == (0, len(extra))


def test_generations_part_at_the_first_other_token_even_if_they_meet_again():
    random = np.random.default_rng(0)
    text = texts_of(random)[0]
    other = [*text[:-3], (5000, 777, len(text) - 3), *text[-2:]]
    ours, theirs, _ = streams(arrange([other], "decoded", random), arrange([text], "right", random))
    assert (ours.partner != NONE).sum() == len(text) - 3
    assert have_parted(Leftovers.of(ours), Leftovers.of(theirs))
