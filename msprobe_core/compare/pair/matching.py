"""Match the calls inside two paired modules. Each call meets a bounded number of candidates, so time is linear."""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence

from msprobe_core.compare.pair.similarity import ENOUGH, Features, agree, score
from msprobe_core.dump.records import Call
from msprobe_core.io.portable_paths import same_place
from msprobe_core.ops.traits import Trait

Matches = list[tuple[Call, Call]]
Matcher = Callable[[list[Call], list[Call], Features, Features], Matches]

_NEAREST = 4  # candidates on each side of a call's expected place, under each of its keys


def match_in_step(ours: list[Call], theirs: list[Call], target: Features, golden: Features) -> Matches:
    """The usual case: both runs make the same calls in the same order, and nothing suggests otherwise."""
    if len(ours) != len(theirs):
        return []
    names = list(map(target.name, ours))
    if names != list(map(golden.name, theirs)):
        return []
    counts = Counter(names)
    return [
        (call, other)
        for name, call, other in zip(names, ours, theirs)
        if call.kind == "module" or counts[name] == 1 or _same_line(call, other) or _same_output(call, other)
    ]


def _same_line(call: Call, other: Call) -> bool:
    return bool(call.source) and same_place(call.source, other.source)


def _same_output(call: Call, other: Call) -> bool:
    return any(map(agree, call.tensors("output")[:1], other.tensors("output")[:1]))


def match_by_name(ours: list[Call], theirs: list[Call], target: Features, golden: Features) -> Matches:
    """Where both runs call the same modules, names decide: weights that were loaded crosswise are then a fault."""
    ours, theirs = ([call for call in calls if call.kind == "module"] for calls in (ours, theirs))
    if Counter(map(target.name, ours)) != Counter(map(golden.name, theirs)):
        return []
    return _in_order(ours, theirs, list(map(target.name, ours)), list(map(golden.name, theirs)))


def match_by_evidence(ours: list[Call], theirs: list[Call], target: Features, golden: Features) -> Matches:
    """The likeliest pairs first; between equals, those at the same place in their sequences."""
    places: dict[Hashable, list[int]] = defaultdict(list)
    for place, other in enumerate(theirs):
        for key in golden.keys(other):
            places[key].append(place)
    candidates = []
    for place, call in enumerate(ours):
        expected = place * len(theirs) / len(ours)
        near: set[int] = set()
        for key in target.keys(call):
            middle = bisect_left(places[key], expected)
            near.update(places[key][max(0, middle - _NEAREST) : middle + _NEAREST])
        for other_place in near:
            points = score(call, theirs[other_place], target, golden)
            if points >= ENOUGH:
                candidates.append((-round(points, 3), abs(other_place - expected), place, other_place))
    matched: dict[int, int] = {}
    taken = set()
    for *_, place, other_place in sorted(candidates):
        if place not in matched and other_place not in taken:
            matched[place] = other_place
            taken.add(other_place)
    return [(ours[place], theirs[other_place]) for place, other_place in matched.items()]


def match_by_line(ours: list[Call], theirs: list[Call], target: Features, golden: Features) -> Matches:
    """Ops that the same lines of code make equally often, where a fault has left them no values in common."""
    keys, other_keys = ([_line_key(call) for call in calls] for calls in (ours, theirs))
    counts, other_counts = Counter(keys), Counter(other_keys)
    shared = [key if key is not None and counts[key] == other_counts[key] else () for key in keys]
    return _in_order(ours, theirs, shared, other_keys)


def _line_key(call: Call) -> Hashable:
    if call.kind != "api" or call.parent is None or len(call.stack) <= len(call.parent.stack):
        return None
    sizes = [leaf.size for leaf in call.tensors("output")[:1]]
    return call.op, *sizes, *call.stack[: len(call.stack) - len(call.parent.stack)]


def match_by_order(ours: list[Call], theirs: list[Call], target: Features, golden: Features) -> Matches:
    """The last resort, where a fault has left no values in common: as many calls of one op and size, in order."""
    ours = [call for call in ours if not _moves_indices(call, target)]
    keys, other_keys = (
        [(call.kind, features.side.op(call), *(leaf.size for leaf in call.tensors("output")[:1])) for call in calls]
        for calls, features in ((ours, target), (theirs, golden))
    )
    counts, other_counts = Counter(keys), Counter(other_keys)
    return _in_order(ours, theirs, [key if counts[key] == other_counts[key] else None for key in keys], other_keys)


def _moves_indices(call: Call, features: Features) -> bool:
    """Tokens, labels and positions share one size, and no fault in the arithmetic makes them disagree."""
    rearranges = call.kind == "api" and Trait.REARRANGING in features.side.traits(call)
    return rearranges and not any(leaf.is_float for leaf in call.tensors("output"))


def _in_order(
    ours: list[Call], theirs: list[Call], keys: Sequence[Hashable], other_keys: Sequence[Hashable]
) -> Matches:
    queues: dict[Hashable, deque[Call]] = defaultdict(deque)
    for key, other in zip(other_keys, theirs):
        queues[key].append(other)
    return [(call, queues[key].popleft()) for key, call in zip(keys, ours) if queues[key]]
