"""Pair the tensors and plain values of two paired records."""

from functools import lru_cache

from msprobe_core.compare.pair.estimate import estimate
from msprobe_core.compare.pair.run import INPUTS, content_of
from msprobe_core.compare.pair.vocabulary import Vocabulary
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.ops.traits import Trait

LeafPairs = list[tuple[Leaf, Leaf]]

_MOST_CANDIDATES = 8  # places on each side in which a tensor's partner is sought; long lists keep their order


def pair_leaves(call: Call, other: Call, ours: Vocabulary, theirs: Vocabulary) -> LeafPairs:
    """By place where both calls are written alike; else by name, then by size and value."""
    leaves, others = call.leaves, other.leaves
    if _are_alike(leaves, others):
        pairs = list(zip(leaves, others))
    else:
        partners: dict[Leaf, Leaf] = {}
        for group in {_group(leaf) for leaf in leaves}:
            mine, yours = ([leaf for leaf in side if _group(leaf) == group] for side in (leaves, others))
            partners.update(_pair_group(mine, yours, ours, theirs))
        pairs = [(leaf, partners[leaf]) for leaf in leaves if leaf in partners]
    return _commuted(pairs) if not call.is_backward and Trait.COMMUTATIVE in ours.traits(call) else pairs


def pair_gradients(call: Call, other: Call, forward: LeafPairs) -> LeafPairs:
    """Two gradients are partners if the tensors that they belong to are."""
    partner_path = {leaf.path: partner.path for leaf, partner in forward}
    handed_on = _handed_on(call), _handed_on(other)
    for leaf, partner in forward:
        if (leaf in handed_on[0]) != (partner in handed_on[1]):
            del partner_path[leaf.path]
    theirs = {(leaf.section, gradient_of(leaf)): leaf for leaf in other.leaves}
    pairs = ((leaf, theirs.get((leaf.section, partner_path.get(gradient_of(leaf) or "")))) for leaf in call.leaves)
    return [(leaf, partner) for leaf, partner in pairs if partner is not None and leaf.is_tensor == partner.is_tensor]


def _handed_on(backward: Call) -> list[Leaf]:
    """The inputs that a module returns beside its result. Their gradients include those of their later uses."""
    call = backward.forward
    if call is None or call.kind != "module":
        return []
    paths = set(map(gradient_of, backward.tensors("input")))
    returned = {content_of(leaf) for leaf in call.tensors("output")[1:] if leaf.path in paths}
    return [leaf for leaf in call.tensors(*INPUTS) if content_of(leaf) in returned]


def gradient_of(leaf: Leaf) -> str | None:
    """The path, in the forward record, of the tensor that a gradient belongs to; None in mindstudio-probe's dumps."""
    paths = leaf.call.form.gradient_of
    return paths[leaf.section][_position(leaf.path)] if paths else None


@lru_cache(maxsize=256)
def _position(path: str) -> int:
    return int(path.rpartition(".")[2])


def _are_alike(leaves: tuple[Leaf, ...], others: tuple[Leaf, ...]) -> bool:
    for leaf, other in zip(leaves, others):
        ours, theirs = leaf.tensor, other.tensor
        if leaf.path != other.path or leaf.is_tensor != other.is_tensor or ours.shape != theirs.shape:
            return False
        if ours.dtype != theirs.dtype and not _same_kind(leaf, other):
            return False
    return len(leaves) == len(others)


def _same_kind(leaf: Leaf, other: Leaf) -> bool:
    """A mask of booleans and a mask of floats say the same in ways that cannot be subtracted."""
    return leaf.tensor.dtype == other.tensor.dtype or leaf.is_float == other.is_float


def _group(leaf: Leaf) -> tuple[str, bool]:
    """A built dump gives an op's weights as its parameters."""
    is_operand = leaf.section == "kwargs" or (leaf.section == "parameters" and leaf.call.kind == "api")
    return "input" if is_operand else leaf.section, leaf.is_tensor


def _pair_group(mine: list[Leaf], yours: list[Leaf], ours: Vocabulary, theirs: Vocabulary) -> dict[Leaf, Leaf]:
    named = {theirs.label(leaf): leaf for leaf in yours}
    partners: dict[Leaf, Leaf] = {}
    for leaf in mine:
        label = ours.label(leaf)
        other = named.get(label)
        # A bare position says little of a tensor when the two calls are written differently.
        is_named = label != leaf.path or leaf.call.kind == "debug" or not label.rpartition(".")[2].isdigit()
        if other is not None and (not leaf.is_tensor or (is_named and _same_kind(leaf, other))):
            partners[leaf] = named.pop(label)
    taken = set(partners.values())
    rest, other_rest = [leaf for leaf in mine if leaf not in partners], [leaf for leaf in yours if leaf not in taken]
    if not mine[0].is_tensor:
        by_path = {leaf.path: leaf for leaf in other_rest}
        return partners | {leaf: by_path[leaf.path] for leaf in rest if leaf.path in by_path}
    partners.update(_pair_by_value(rest, other_rest))
    # The first tensors are the main ones, and partners even if their sizes have come apart.
    if yours and mine[0] not in partners and yours[0] not in partners.values() and _same_kind(mine[0], yours[0]):
        partners[mine[0]] = yours[0]
    if mine[0].section == "output" and mine[0].call.parent is None and len(mine) == len(yours):
        # Results of the program that have the same path are partners, even if their sizes differ.
        free = {leaf.path: leaf for leaf in yours if leaf not in partners.values()}
        partners.update({leaf: free[leaf.path] for leaf in mine if leaf not in partners and leaf.path in free})
    return partners


def _pair_by_value(mine: list[Leaf], yours: list[Leaf]) -> dict[Leaf, Leaf]:
    candidates = [
        (round(estimate(leaf, other).error, 1), abs(place - other_place), place, other_place)
        for place, leaf in enumerate(mine)
        for other_place in range(max(0, place - _MOST_CANDIDATES), min(len(yours), place + _MOST_CANDIDATES))
        if leaf.size == (other := yours[other_place]).size and _same_kind(leaf, other)
    ]
    partners: dict[Leaf, Leaf] = {}
    taken = set()
    for *_, place, other_place in sorted(candidates):
        if mine[place] not in partners and other_place not in taken:
            partners[mine[place]] = yours[other_place]
            taken.add(other_place)
    return partners


def _commuted(pairs: LeafPairs) -> LeafPairs:
    """`a + b` against `b + a`."""
    if len(pairs) < 3 or not (pairs[0][0].is_tensor and pairs[1][0].is_tensor) or pairs[1][0].section == "output":
        return pairs
    (a, x), (b, y) = pairs[:2]
    straight = estimate(a, x).error + estimate(b, y).error
    if straight > 0.1 and estimate(a, y).error + estimate(b, x).error < straight / 2:
        return [(a, y), (b, x), *pairs[2:]]
    return pairs
