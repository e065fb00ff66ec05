"""Pair the calls of two runs, from the outside in. The result is plain data."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from msprobe_core.compare.pair import matching
from msprobe_core.compare.pair.leaves import LeafPairs, pair_gradients, pair_leaves
from msprobe_core.compare.pair.run import Side, descendants
from msprobe_core.compare.pair.similarity import Features
from msprobe_core.dump.names import UNKNOWN_CLASS
from msprobe_core.dump.records import Call
from msprobe_core.dump.schema import UNOBSERVED_UPDATE


@dataclass(frozen=True)
class Overrides:
    """What mapping files decide for one pair of dumps. The evidence decides the rest."""

    calls: Mapping[Call, Call | None] = field(default_factory=dict)
    """The golden partner of a target's forward call; None keeps it unpaired."""
    rows: Mapping[str, str | None] = field(default_factory=dict)
    """The golden partner of a target's row, by row name; None keeps it unpaired."""


class Pairing:
    """Which record of the golden run each record of the target run is, and which tensor each tensor."""

    def __init__(self, target: Side, golden: Side, overrides: Overrides | None = None) -> None:
        self.sides = self.target, self.golden = target, golden
        self.has_updates = all(any(call.form.parameters_after for call in side.dump.calls) for side in self.sides)
        """Whether both dumps hold an optimizer's step with its gradients and weights."""
        self.partner: dict[Call, Call] = {}
        """Target to golden, for records of every kind."""
        self.reverse: dict[Call, Call] = {}
        self._overrides = overrides or Overrides()
        self._leaves: dict[Call, LeafPairs | None] = {}
        self._forms_in_order: set[tuple[int, ...]] = set()
        """Where the forward values are paired in their order, the four records' forms decide for the gradients."""
        self._settled: set[Call] = set(self._overrides.calls)
        """The calls of both runs that have a partner, or are to have none."""
        self._features = Features(target), Features(golden)
        self._link((call, other) for call, other in self._overrides.calls.items() if other is not None)
        self._settled.update(self.reverse)
        scopes: list[tuple[Call | None, Call | None]] = [(None, None), *self.partner.items()]
        while scopes:
            scopes += self._pair_children(*scopes.pop())
        del self._settled, self._features
        self._pair_followers()

    def leaves(self, call: Call) -> LeafPairs:
        """The paired tensors and plain values of a paired target record."""
        other = self.partner[call]
        if call not in self._leaves:
            self._leaves[call] = self._pair_leaves(call, other)
        pairs = self._leaves[call]
        return list(zip(call.leaves, other.leaves)) if pairs is None else pairs

    def _pair_leaves(self, call: Call, other: Call) -> LeafPairs | None:
        """None if all are paired in their order."""
        forward = self.target.repeats.get(call.forward, call.forward) if call.forward else None
        forms = None
        if call.form.gradient_of is None or other.form.gradient_of is None or forward not in self.partner:
            pairs = pair_leaves(call, other, self.target.vocabulary, self.golden.vocabulary)
        else:
            assert forward is not None
            if forward not in self._leaves:
                self.leaves(forward)
            if self._leaves[forward] is None and not self._overrides.rows:
                forms = id(call.form), id(other.form), id(forward.form), id(self.partner[forward].form)
                if forms in self._forms_in_order:
                    return None
            pairs = pair_gradients(call, other, self.leaves(forward))
        pairs = self._overridden(call, other, pairs) if self._overrides.rows else pairs
        if len(call.leaves) != len(other.leaves) or pairs != list(zip(call.leaves, other.leaves)):
            return pairs
        if forms is not None:
            self._forms_in_order.add(forms)
        return None

    @cached_property
    def unpaired(self) -> tuple[list[Call], list[Call]]:
        """The records of the target, and of the golden run, that have no partner.

        Recomputations need none, and neither do the calls inside a quantised layer and its partner.
        """
        layers = [call for a, b in self.partner.items() if a.form.quantised or b.form.quantised for call in (a, b)]
        excused = descendants(layers).union(self.target.repeats, self.golden.repeats)
        ours, theirs = (
            [call for call in side.dump.calls if not (call in paired or call.is_frame or call in excused)]
            for side, paired in ((self.target, self.partner), (self.golden, self.reverse))
        )
        return ours, theirs

    def _link(self, matches: Iterable[tuple[Call, Call]]) -> None:
        for call, other in matches:
            self.partner[call], self.reverse[other] = other, call

    def _pair_children(self, call: Call | None, other: Call | None) -> matching.Matches:
        """Match the calls inside two partners. Returns the new pairs that have calls inside them in turn."""
        ours, theirs = self.target.children.get(call, []), self.golden.children.get(other, [])
        found: matching.Matches = []

        def apply(*matchers: matching.Matcher) -> None:
            nonlocal ours, theirs
            for matcher in matchers:
                ours, theirs = self._free(ours), self._free(theirs)
                if not ours or not theirs:
                    return
                matches = [self._unwrapped(*match) for match in matcher(ours, theirs, *self._features)]
                self._link(matches)
                self._settled.update(*matches)
                found.extend(matches)

        apply(matching.match_in_step, matching.match_by_name, matching.match_by_evidence)
        # A module without a partner may be a wrapper, or a function in the other run: look at what is inside it.
        while ours and (opened := self._open_largest(ours, theirs)) is not None:
            ours, theirs = opened
            apply(matching.match_by_name, matching.match_by_evidence)
        apply(matching.match_by_line, matching.match_by_order)
        return [pair for pair in found if pair[0] in self.target.children and pair[1] in self.golden.children]

    def _free(self, calls: list[Call]) -> list[Call]:
        settled = self._settled
        return [call for call in calls if call not in settled]

    def _unwrapped(self, call: Call, other: Call) -> tuple[Call, Call]:
        """A wrapper looks just like the one module inside it. That module is the partner, if its class is."""
        if call.kind == "api" or self.target.op(call) == self.golden.op(other):
            return call, other
        if UNKNOWN_CLASS in (call.op, other.op) and call.parent is other.parent is None:
            return call, other  # nothing says that either model is a wrapper
        ours, theirs = _wrapped(call, self.target), _wrapped(other, self.golden)
        alike = ((a, b) for a in ours for b in theirs if self.target.op(a) == self.golden.op(b))
        inner = next(alike, (call, other))
        self._settled.update(ours[: ours.index(inner[0])], theirs[: theirs.index(inner[1])])
        return inner

    def _open_largest(self, ours: list[Call], theirs: list[Call]) -> tuple[list[Call], list[Call]] | None:
        """Replace the unpaired modules with the most weights by their children: the partners of the rest are there."""
        ours, theirs = self._free(ours), self._free(theirs)
        sizes = {
            call: (features.weights(call).size, features.side.children[call])
            for calls, features in zip((ours, theirs), self._features)
            for call in calls
            if call in features.side.children
        }
        if not (sizes and ours and theirs):
            return None
        largest = max(size for size, _ in sizes.values())
        inside = {call: children for call, (size, children) in sizes.items() if size >= 0.9 * largest}
        # A layer waits for its partner, which may be inside a wrapper that holds little else.
        wrappers = {call: children for call, children in inside.items() if _has_module(children)}
        inside = wrappers or inside
        ours, theirs = ([inner for call in calls for inner in inside.get(call, [call])] for calls in (ours, theirs))
        return ours, theirs

    def _pair_followers(self) -> None:
        """Gradients follow their forward calls; optimizer steps and saved variables go by name and order."""
        for call, other in list(self.partner.items()):
            if call.backward:
                self._link(zip(call.backward, other.backward))
        modules = {call.module: other.module for call, other in self.partner.items() if call.kind == "module"}
        queues: dict[Hashable, deque[Call]] = defaultdict(deque)
        for other in self.golden.dump.calls:
            if other.kind not in ("api", "module"):
                queues[_follower_key(other, other.module)].append(other)
        for call in self.target.dump.calls:
            if call.kind not in ("api", "module"):
                queue = queues[_follower_key(call, modules.get(call.module, call.module))]
                self._link([(call, queue.popleft())] if queue else [])

    def _overridden(self, call: Call, other: Call, pairs: LeafPairs) -> LeafPairs:
        rows, theirs = self._overrides.rows, {leaf.row: leaf for leaf in other.leaves}
        chosen = {leaf: theirs[row] for leaf in call.leaves if (row := rows.get(leaf.row)) in theirs and row}
        kept = {leaf: partner for leaf, partner in pairs if leaf.row not in rows and partner not in chosen.values()}
        merged = {leaf: partner for leaf, partner in (kept | chosen).items() if leaf.is_tensor == partner.is_tensor}
        return [(leaf, merged[leaf]) for leaf in call.leaves if leaf in merged]


def _has_module(calls: list[Call]) -> bool:
    return any(call.kind == "module" for call in calls)


def _wrapped(call: Call, side: Side) -> list[Call]:
    """A module, the only module inside it, and so on."""
    chain = [call]
    while len(inside := [child for child in side.children.get(chain[-1], ()) if child.kind == "module"]) == 1:
        chain += inside
    return chain


def _follower_key(call: Call, module: str) -> Hashable:
    if call.kind == "optimizer":
        return call.kind, call.op == UNOBSERVED_UPDATE
    return call.kind, {"parameters_grad": module, "debug": call.op}.get(call.kind)
