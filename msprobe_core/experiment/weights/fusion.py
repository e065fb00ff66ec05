"""Find the projections that one model keeps apart and the other in one matrix, such as q, k and v."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import combinations, islice, product

from msprobe_core.experiment.weights.dataflow import Dataflow
from msprobe_core.experiment.weights.recipes import Recipe
from msprobe_core.experiment.weights.slots import Slot, form_of
from msprobe_core.numerics.grouping import grouped

Unit = tuple[Slot, ...]
"""One weight, or several that take the same input and count as one."""

_MOST_PARTS = 4
_MOST_TRIED = 5000


def find_bundles(ours: list[Slot], theirs: list[Slot], flow: Dataflow) -> list[list[Unit]]:
    """Each way of bundling weights that best gives both models the same shapes, with the fewest bundles."""
    surplus = Counter(slot.form for slot in ours)
    surplus.subtract(slot.form for slot in theirs)
    if not any(surplus.values()):
        return [[]]
    places = [*_places(ours, theirs, flow), *_places(theirs, ours, flow)]
    signs = dict.fromkeys(ours, 1) | dict.fromkeys(theirs, -1)
    fused_roles = {frozenset(slot.roles) for slot in signs if len(slot.roles) > 1}

    def cost(bundles: list[Unit]) -> tuple[int, ...]:
        left = surplus.copy()
        for bundle in bundles:
            left[unit_form(bundle, flow)] += signs[bundle[0]]
            for slot in bundle:
                left[slot.form] -= signs[slot]
        unnamed = sum(unit_roles(bundle) not in fused_roles for bundle in bundles)
        return sum(map(abs, left.values())), len(bundles), unnamed

    ways = [[bundle for place in way for bundle in place] for way in islice(product(*places), _MOST_TRIED)]
    costs = [cost(way) for way in ways]
    least = min(costs)
    return [way for way, own in zip(ways, costs) if own == least]


def _places(slots: list[Slot], others: list[Slot], flow: Dataflow) -> list[list[list[Unit]]]:
    """For each set of projections of one input: the ways of bundling some of them, alike in all layers."""
    forms = {slot.form for slot in others}
    matrices = sorted((slot for slot in slots if len(slot.shape) > 1), key=lambda slot: flow.uses[slot].turn)
    sets = grouped(matrices, lambda slot: (flow.uses[slot].ancestors, slot.parent, _oriented(slot, flow)[1:]))
    places = []
    for layers in grouped(sets.values(), lambda members: tuple(slot.pattern for slot in members)).values():
        count = len(layers[0])
        if 1 < count <= _MOST_PARTS:
            subsets = (subset for size in range(2, count + 1) for subset in combinations(range(count), size))
            ways = ([tuple(members[place] for place in subset) for members in layers] for subset in subsets)
            places.append([[], *(way for way in ways if unit_form(way[0], flow) in forms)])
    return places


def unit_form(unit: Unit, flow: Dataflow) -> Hashable:
    if len(unit) == 1:
        return unit[0].form
    return form_of((sum(_outputs(unit, flow)), *_oriented(unit[0], flow)[1:]), unit[0].is_float)


def unit_roles(unit: Unit) -> frozenset[str]:
    return frozenset(role for slot in unit for role in slot.roles)


def group_counts(parts: Unit, flow: Dataflow) -> list[int]:
    """Into how many runs the fused matrix may fall: one, one for each head or query group, or one for each row."""
    common = math.gcd(*_outputs(parts, flow))
    return sorted({1, common} | {size for size in flow.sizes if size and common % size == 0})


def fused_recipes(fused: Slot, parts: Unit, groups: int, is_target_fused: bool, flow: Dataflow) -> dict[Slot, Recipe]:
    """`parts` are in the order in which `fused` holds them."""
    sizes, part_axis = _outputs(parts, flow), _output_axis(parts[0], flow)
    fused_axis = _output_axis(fused, flow)
    if fused.shape[fused_axis] != sum(sizes):
        fused_axis = fused.shape.index(sum(sizes))
    is_turned = (fused_axis == 0) != (part_axis == 0)
    if is_target_fused:
        return {fused: Recipe(tuple(slot.name for slot in parts), groups=groups, axis=part_axis, transpose=is_turned)}
    return {slot: Recipe((fused.name,), sizes, part, groups, fused_axis, is_turned) for part, slot in enumerate(parts)}


def guess_by_roles(ours: list[Slot], theirs: list[Slot]) -> dict[Slot, Recipe]:
    """What names such as `qkv` suggest, for a mapping that the user checks. Only a run tells blocks from heads."""
    recipes = {}
    for is_target_fused, (slots, others) in ((True, (ours, theirs)), (False, (theirs, ours))):
        waiting = grouped(others, lambda slot: (slot.roles, slot.label))
        for fused in (slot for slot in slots if len(slot.roles) > 1):
            queues = [waiting[(role,), fused.label] for role in fused.roles]
            parts = [queue.pop(0) for queue in queues if queue]
            sizes = tuple(part.shape[0] for part in parts if part.shape and part.shape[1:] == fused.shape[1:])
            if len(sizes) < len(queues) or (sum(sizes),) != fused.shape[:1]:
                continue
            if is_target_fused:
                recipes[fused] = Recipe(tuple(part.name for part in parts))
            else:
                recipes |= {slot: Recipe((fused.name,), sizes, part) for part, slot in enumerate(parts)}
    return recipes


def _outputs(parts: Sequence[Slot], flow: Dataflow) -> tuple[int, ...]:
    return tuple(_oriented(slot, flow)[0] for slot in parts)


def _oriented(slot: Slot, flow: Dataflow) -> tuple[int, ...]:
    return slot.shape[::-1] if _output_axis(slot, flow) else slot.shape


def _output_axis(slot: Slot, flow: Dataflow) -> int:
    if slot.output_axis is not None:
        return slot.output_axis
    return int(len(slot.shape) == 2 and slot.shape[0] == flow.uses[slot].width != slot.shape[1])
