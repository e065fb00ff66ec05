"""Pair the weights whose names decide."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import permutations

from msprobe_core.experiment.weights.proposal import Proposal, distinct
from msprobe_core.experiment.weights.slots import Slot, words_of
from msprobe_core.numerics.grouping import grouped


def namesakes(ours: Sequence[Slot], theirs: Sequence[Slot]) -> dict[Slot, Slot]:
    by_name = {(slot.path, slot.label): slot for slot in theirs}
    exact = {slot.name: slot for slot in theirs}
    numbering = _numbering(ours), _numbering(theirs)
    own_names = {slot.name for slot in ours}
    found = {}
    for slot in ours:
        other = exact.get(slot.name) or by_name.get((slot.path, slot.label))
        if other is None or not fits(slot, other) or (other.name != slot.name and other.name in own_names):
            continue
        # Where one model has layers 0, 2 and 4 and the other 0, 1 and 2, the two called 2 are not partners.
        if all(numbering[0][stem] == numbering[1][stem] for stem, _ in _numbered(slot.path)):
            found[slot] = other
    return found


def without_coincidences(named: dict[Slot, Slot], ours: Sequence[Slot], theirs: Sequence[Slot]) -> dict[Slot, Slot]:
    """If its neighbours of the same shape have other names, a `proj` of each model may well be two different layers."""
    paired = {*named, *named.values()}
    renamed = {(slot.parent, slot.form) for slot in (*ours, *theirs) if slot.is_required and slot not in paired}
    unsure = {slot.layer for slot in named if slot.label != "bias" and (slot.parent, slot.form) in renamed}
    return {slot: other for slot, other in named.items() if slot.layer not in unsure}


def fits(slot: Slot, other: Slot) -> bool:
    """A layer from 2 to 3 features is not one from 3 to 2, if the classes tell which axis is which."""
    if slot.form != other.form:
        return False
    if slot.output_axis is None or other.output_axis is None or len(slot.axes) != 2 or slot.is_square:
        return True
    return (slot.axes == other.axes) == (slot.output_axis == other.output_axis)


def pair_lists(proposal: Proposal) -> None:
    """Pair a weight that is the only one of its kind in each model, or in each layer of a list."""
    keys: list[Callable[[Slot], Hashable]] = [
        lambda slot: (slot.label, slot.roles) if slot.roles else slot,
        lambda slot: (slot.label, slot.local_name) if not re.search(r"\d", slot.local_name) else slot,
        _sizes_in_and_out,
        lambda slot: (slot.label, slot.kind) if slot.output_axis is not None else slot,
        lambda slot: slot.label,
        lambda slot: None,
    ]
    count = None
    while count != len(proposal.recipes):  # a pair may leave another as the only one
        count = len(proposal.recipes)
        for key in keys:
            _pair_groups(proposal, key, is_required=True)


def _sizes_in_and_out(slot: Slot) -> Hashable:
    if slot.output_axis is None or len(slot.axes) != 2 or slot.is_square:
        return slot
    return slot.axes[::-1] if slot.output_axis else slot.axes


def _pair_groups(proposal: Proposal, key: Callable[[Slot], Hashable], is_required: bool) -> None:
    sides = ([slot for slot in distinct(side) if slot.is_required == is_required] for side in proposal.free())
    mine, yours = (grouped(side, lambda slot: (slot.form, key(slot))) for side in sides)
    for kind, slots in mine.items():
        _pair_list(proposal, slots, yours[kind])


def _pair_list(proposal: Proposal, ours: list[Slot], theirs: list[Slot]) -> None:
    is_list = len(ours) == len(theirs) and _is_one_list(ours) and _is_one_list(theirs)
    if is_list and all(map(fits, ours, theirs)) and all(map(proposal.is_free, ours + theirs)):
        for slot, other in zip(ours, theirs):
            proposal.pair(slot, other, "order of definitions")
            proposal.follow(slot, [other], proposal.recipes[slot], "order of definitions")


def _is_one_list(slots: list[Slot]) -> bool:
    """A list of blocks is in order, and so is a sequence. A list of bare layers may be k, q and v."""
    if len({slot.pattern for slot in slots}) > 1:
        return False
    bare = [slot for slot in slots if slot.local_name.isdigit() and not slot.is_in_sequence]
    return len({slot.parent for slot in bare}) == len(bare)


def pair_buffers(proposal: Proposal) -> None:
    """Those of modules without a weight. Their shape alone shows nothing: one may be a scale, and one its inverse."""
    _pair_groups(proposal, lambda slot: (slot.label, *slot.pattern.split(".")[-2:-1]), is_required=False)


def crossed_names(proposal: Proposal) -> dict[Slot, Slot]:
    """Weights that were paired against their names, each with the golden weight of its name.

    Both models then have the same names side by side, and the target uses one in the other's place.
    """
    partners = proposal.partners()
    crossed: dict[Slot, Slot] = {}
    for slots in grouped(partners, lambda slot: (slot.parent, slot.form, slot.label)).values():
        theirs = {partners[slot].roles or partners[slot].local_name: partners[slot] for slot in slots}
        ours = {slot.roles or slot.local_name: slot for slot in slots if not slot.local_name.isdigit()}
        if len(ours) == len(slots) and ours.keys() == theirs.keys():
            wrong = {slot: theirs[name] for name, slot in ours.items() if theirs[name] is not partners[slot]}
            crossed |= {slot: other for slot, other in wrong.items() if fits(slot, other)}
        for slot, mate in permutations(slots, 2):
            if _has_word_of(slot, mate, partners) and _has_word_of(mate, slot, partners) and fits(slot, partners[mate]):
                crossed.setdefault(slot, partners[mate])
    return crossed


def _has_word_of(slot: Slot, mate: Slot, partners: dict[Slot, Slot]) -> bool:
    """Whether its name fits its mate's partner and not its own, as `fc_mean` fits `mean` and not `std`."""
    words, shared, own, other = (set(words_of(s.local_name)) for s in (slot, mate, partners[slot], partners[mate]))
    return bool((words - shared) & (other - own)) and not (words - shared) & own


def _numbered(path: str) -> list[tuple[str, str]]:
    """For each number in a path, what comes before it and the number."""
    return [(path[: match.start()], match[0]) for match in re.finditer(r"\d+", path)]


def _numbering(slots: Sequence[Slot]) -> dict[str, set[str]]:
    numbers = defaultdict(set)
    for slot in slots:
        for stem, number in _numbered(slot.path):
            numbers[stem].add(number)
    return numbers
