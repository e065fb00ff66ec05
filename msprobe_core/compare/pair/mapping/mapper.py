"""Apply the rules of mapping files to one pair of dumps."""

from collections import Counter
from collections.abc import Callable, Iterable

from msprobe_core.compare.pair.mapping.files import ApiRule, MappingRule, Mappings
from msprobe_core.compare.pair.mapping.row_names import leaves_by_row, row_name
from msprobe_core.compare.pair.pairing import Overrides
from msprobe_core.compare.pair.run import Side
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.errors import did_you_mean
from msprobe_core.numerics.grouping import grouped
from msprobe_core.ops.paths import prefixes

_ROOTS = ("TopLayer", "Cell")
_MOST_HINTS = 3  # finding the nearest of many names is slow


class Mapper:
    """Call it with two sides for their overrides. Rows come first, then cells, layers and APIs."""

    def __init__(self, mappings: Mappings) -> None:
        self._mappings = mappings
        self._calls: dict[Call, Call | None] = {}
        self._taken: set[Call] = set()
        self.rows: dict[str, str | None] = {}
        self.unused: dict[MappingRule, str] = {}
        """Why a rule decided nothing."""

    def __call__(self, target: Side, golden: Side) -> Overrides:
        self._map_rows(target, golden)
        self._map_cells(target, golden)
        self._map_layers(target, golden)
        ours, theirs = (_grouped(side, "api", lambda call: f"{call.prefix}.{call.op}") for side in (target, golden))
        for api in self._mappings.apis:
            if self._found(api.rule, "API", ours, theirs):
                for call, other in self._link(ours[api.rule.target], theirs[api.rule.golden]):
                    self._map_slots(api, call, other)
        for call in target.dump.calls:
            is_layer = call.kind == "module" and all(child.kind != "module" for child in call.children)
            if is_layer and not call.is_backward and call.module in self._mappings.unpaired_layers:
                self._calls.setdefault(call, None)
        return Overrides(self._calls, self.rows)

    def _link(self, ours: list[Call], theirs: list[Call]) -> list[tuple[Call, Call]]:
        """Pair the calls that are still free, in order."""
        free = [call for call in ours if call not in self._calls], [call for call in theirs if call not in self._taken]
        pairs = list(zip(*free))
        self._calls.update(pairs)
        self._taken.update(other for _, other in pairs)
        return pairs

    def _found(self, rule: MappingRule, what: str, ours: Iterable[str], theirs: Iterable[str]) -> bool:
        for run, name, known in (("target", rule.target, ours), ("golden", rule.golden, theirs)):
            if name and name not in known:
                hint = did_you_mean(name, known) if len(self.unused) < _MOST_HINTS else ""
                self.unused[rule] = f"the {run} run has no {what} {name!r}.{hint}"
                return False
        return True

    def _map_rows(self, target: Side, golden: Side) -> None:
        if not self._mappings.rows:
            return
        ours, theirs = leaves_by_row(target), leaves_by_row(golden)
        votes: Counter[tuple[Call, Call]] = Counter()
        for rule in self._mappings.rows:
            if self._found(rule, "row", ours, theirs):
                leaf, other = ours[rule.target], theirs.get(rule.golden)
                self.rows[leaf.row] = None if other is None else other.row
                if other is not None:
                    # A result says more about which call it is than an input, which other calls share.
                    votes[_first_run(leaf, target), _first_run(other, golden)] += 1 + (leaf.section == "output")
        mine, yours = set(target.calls), set(golden.calls)
        for (call, partner), _ in votes.most_common():
            if call in mine and partner in yours:
                self._link([call], [partner])
        for call in target.calls:
            if call.leaves and not any(self.rows.get(leaf.row, True) for leaf in call.leaves):
                self._calls.setdefault(call, None)

    def _map_cells(self, target: Side, golden: Side) -> None:
        """A whole `path.Class`, or else any part of one."""
        ours, theirs = (_grouped(side, "module", lambda call: f"{call.module}.{call.op}") for side in (target, golden))
        for rule in sorted(self._mappings.cells, key=lambda rule: rule.target not in ours):
            names = [rule.target] if rule.target in ours else [name for name in ours if rule.target in name]
            renamed = [(name, name.replace(rule.target, rule.golden, 1)) for name in names]
            for name, other in renamed:
                self._link(ours[name], theirs.get(other, []))
            if not any(other in theirs for _, other in renamed):
                name, other = renamed[0] if renamed else rule[:2]
                if not self._found(MappingRule(name, other, rule.place), "module", ours, theirs):
                    self.unused[rule] = self.unused.pop(MappingRule(name, other, rule.place))

    def _map_layers(self, target: Side, golden: Side) -> None:
        layers = self._mappings.layers
        if not layers:
            return
        ours, theirs = (_grouped(side, "module", lambda call: call.module) for side in (target, golden))
        unused = {
            rule: f"no {parent} of the target run calls a child {rule.target!r}."
            for parent, rules in layers.items()
            for rule in rules.values()
        }
        renamed: dict[str, tuple[str, list[MappingRule]]] = {"": ("", [])}
        for path in sorted(filter(None, ours), key=len):
            parent = next(prefix for prefix in prefixes(path)[1:] if prefix in renamed)
            classes = [call.op for call in ours.get(parent, [])[:1]]
            if not parent:
                classes += _ROOTS
            rules = {child: rule for name in classes for child, rule in layers.get(name, {}).items()}
            rest = path[len(parent) :].removeprefix(".")
            rule = next((rules[child] for child in prefixes(rest) if child in rules), None)
            above, applied = renamed[parent]
            if rule is not None:
                rest, applied = rule.golden + rest[len(rule.target) :], [*applied, rule]
            other = f"{above}.{rest}" if above else rest
            renamed[path] = other, applied
            for entry in applied:
                if other in theirs:
                    self._link(ours[path], theirs[other])
                    unused.pop(entry, None)
                elif entry is rule and entry in unused:
                    unused[entry] = f"the golden run has no module {other!r}."
        self.unused.update(unused)

    def _map_slots(self, api: ApiRule, call: Call, other: Call) -> None:
        """In a section that the rule lists, the slots that it leaves out stay unpaired."""
        theirs = {row_name(leaf): leaf.row for leaf in other.leaves}
        for leaf in call.leaves:
            section, _, place = row_name(leaf)[len(call.name) + 1 :].partition(".")
            slot, dot, inner = place.partition(".")
            if section in api.slots:
                wanted = f"{other.name}.{section}.{api.slots[section].get(slot)}{dot}{inner}"
                self.rows.setdefault(leaf.row, theirs.get(wanted))


def _first_run(leaf: Leaf, side: Side) -> Call:
    """The forward call whose partner decides that of the leaf's record."""
    call = leaf.call.forward or leaf.call
    return side.repeats.get(call, call)


def _grouped(side: Side, kind: str, name: Callable[[Call], str]) -> dict[str, list[Call]]:
    return dict(grouped((call for call in side.calls if call.kind == kind), name))
