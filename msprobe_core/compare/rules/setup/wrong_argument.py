"""A module does what it is told, and its parent tells it something else. That is the parent's fault."""

from collections.abc import Hashable, Iterator

from msprobe_core.compare.blame.proof import computes
from msprobe_core.compare.comparators import SettingDifference
from msprobe_core.compare.locate.site import Site
from msprobe_core.compare.pair.run import INPUTS, value_of
from msprobe_core.compare.rules.case import Case, Reason, named
from msprobe_core.dump.records import Call, Leaf

_FARTHEST = 200  # tensors that are looked at on the way back to an argument


def wrong_argument(case: Case) -> Reason | None:
    if case.value.phase != "forward" or case.value.role not in ("output", "passed"):
        return None
    pairing, call = case.graph.pairing, case.site.call
    modules = [outer for outer in (call, *call.ancestors()) if outer.kind == "module" and outer in pairing.partner]
    for module in reversed(modules):  # an argument may be handed down through several
        if pairing.target.op(module) != pairing.golden.op(pairing.partner[module]):
            continue  # another class may take other arguments for the same job
        for label, difference in (*_lone_tensors(case, module), *_other_values(case, module, modules[0])):
            site = Site.of(module.parent or module, module.source)
            return Reason(f"it calls {named(module)} with {difference}", {"argument": label}, site)
    return None


def _lone_tensors(case: Case, module: Call) -> Iterator[tuple[str, str]]:
    """Those that only one run gives the module, and from which that run alone computes the blamed value."""
    pairing = case.graph.pairing
    paired = {leaf for pair in pairing.leaves(module) for leaf in pair}
    lone = [
        [leaf for leaf in call.tensors(*INPUTS) if leaf not in paired] for call in (module, pairing.partner[module])
    ]
    for which, leaves in enumerate(lone):
        used = _used_by_one_run(case, which)
        for leaf in leaves:
            # A mask of booleans in one run may be one of floats in the other.
            has_twin = any(other.shape == leaf.shape and other.is_float != leaf.is_float for other in lone[not which])
            if value_of(leaf) in used and not has_twin:
                yield leaf.label, f"{leaf.label} only {'in the golden run' if which else 'here'}"


def _used_by_one_run(case: Case, which: int) -> set[Hashable]:
    """Empty if the other run has code of its own here, which may do the same job: a causal flag for a mask."""
    pairing, call = case.graph.pairing, case.value.call
    if any(computes(pairing.sides[not which], lone) for lone in case.unpaired[not which]):
        return set()
    if any(up.difference.relation == "layout" for up in case.value.operands(case.value.gap())):
        return set()  # the difference began earlier, and shows only here
    leaves = [leaf for lone in case.unpaired[which] for leaf in lone.tensors(*INPUTS)]
    if case.value.role == "output" and pairing.target.op(call) == pairing.golden.op(pairing.partner[call]):
        own, other = (call, pairing.partner[call])[:: -1 if which else 1]
        leaves += own.tensors(*INPUTS) if len(own.tensors(*INPUTS)) > len(other.tensors(*INPUTS)) else []
    return _with_sources(case, which, leaves)


def _with_sources(case: Case, which: int, leaves: list[Leaf]) -> set[Hashable]:
    """Also what they were made from by moves, or by calls without a partner, as a mask is from the padding."""
    pairing, side = case.graph.pairing, case.graph.pairing.sides[which]
    values = list(dict.fromkeys(map(value_of, leaves)))
    for value in values:
        made = side.producers.get(value)
        is_lone = made is not None and made.call not in (pairing.partner, pairing.reverse)[which]
        if made and (is_lone or not computes(side, made.call)) and len(values) < _FARTHEST:
            values += set(map(value_of, made.call.tensors(*INPUTS))).difference(values)
    return set(values)


def _other_values(case: Case, module: Call, innermost: Call) -> Iterator[tuple[str, str]]:
    """The plain arguments that differ, and are those of the blamed call, or switch between two branches of code."""
    pairing = case.graph.pairing
    decided = [
        found.values for found in case.objections.get(case.site.call, ()) if isinstance(found, SettingDifference)
    ]
    for leaf, other in pairing.leaves(module):
        values = leaf.value, other.value
        if _is_choice(leaf) and _is_choice(other) and leaf.value != other.value:
            is_flag = any(case.unpaired) and module is innermost and values in decided + _own(case, module)
            if values in decided or is_flag:
                yield leaf.label, f"{leaf.label} {leaf.value!r} here and {other.value!r} in the golden run"


def _own(case: Case, module: Call) -> list[tuple[object, object]]:
    return [found.values for found in case.objections.get(module, ()) if isinstance(found, SettingDifference)]


def _is_choice(leaf: Leaf) -> bool:
    return leaf.section in INPUTS and leaf.plain is not None and leaf.plain.type in ("int", "float", "bool", "str")
