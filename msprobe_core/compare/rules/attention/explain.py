"""Give the causes that lie in an attention, or in what made its mask or its tables, the reasons of these rules."""

import math
from collections import defaultdict

from msgspec.structs import replace

from msprobe_core.account import Doubt
from msprobe_core.compare.attention.dataflow import maker, makers
from msprobe_core.compare.attention.finding import attentions
from msprobe_core.compare.attention.form import Attention
from msprobe_core.compare.pair.estimate import estimate
from msprobe_core.compare.pair.run import Side
from msprobe_core.compare.rules.attention import RULES
from msprobe_core.compare.rules.attention.case import AttentionCase, AttentionFault
from msprobe_core.compare.rules.attention.scores import attention_axis, attention_cap, attention_scale
from msprobe_core.compare.rules.case import guarded
from msprobe_core.compare.verdict import Cause
from msprobe_core.dump.records import Call
from msprobe_core.ops.paths import prefixes
from msprobe_core.ops.traits import Trait

_QUANTISED_NOISE = 0.1
_EXACT_RULES = ("setting", "weight", "input_data", "rounded_angles", "removed_dropout", "cast")


def attention_cases(target: Side, golden: Side, causes: list[Cause], doubts: list[Doubt]) -> list[AttentionCase]:
    """The attentions in which, or before which, one of the causes may lie. They are paired by their order."""
    modules = {cause.module for cause in causes if cause.phase == "forward"}
    cases = _paired(target, golden, doubts) if modules else []
    return [case for case in cases if any(call.module in modules for call in _calls(case.ours))]


def causes_in_form(target: Side, golden: Side, doubts: list[Doubt]) -> list[Cause]:
    """The noise of quantisation can hide a wrong attention. Its scale, cap and axis are known without any value."""
    cases = (AttentionCase(case.ours, case.theirs, _QUANTISED_NOISE) for case in _paired(target, golden, doubts))
    return [
        Cause(
            phase="forward",
            module=fault.call.module,
            record=fault.call.name,
            golden_record=fault.golden_call.name,
            source=fault.call.source,
            golden_source=fault.golden_call.source,
            input_error=estimate(case.ours.values.leaf, case.theirs.values.leaf).error,
            output_error=estimate(case.ours.result.leaf, case.theirs.result.leaf).error,
            message=fault.message,
            rule=rule.__name__,
            evidence=dict(fault.evidence),
        )
        for case in cases
        for rule in guarded((attention_scale, attention_cap, attention_axis), doubts)
        for fault in rule(case) or ()
    ]


def _paired(target: Side, golden: Side, doubts: list[Doubt]) -> list[AttentionCase]:
    (find,) = guarded([attentions], doubts)
    ours, theirs = find(target) or [], find(golden) or []
    if len(ours) != len(theirs):
        return []
    cases = []
    for own, other in zip(ours, theirs):
        if math.prod(own.shape[:2]) == math.prod(other.shape[:2]):
            own.batch = other.batch = math.gcd(own.batch, other.batch)
        if own.batch == other.batch and own.shape[2:] == other.shape[2:]:
            cases.append(AttentionCase(own, other))
    return cases


def explain_attention(cases: list[AttentionCase], causes: list[Cause], doubts: list[Doubt]) -> list[list[Cause]]:
    """For each cause, what takes its place: itself, or one for each fault.

    An attention whose only faults were handed to it, in a mask or a table that isolation could not replace, has none.
    """
    faults: dict[int, dict[str, tuple[str, AttentionFault]]] = defaultdict(dict)
    superseded: set[int] = set()
    echoes: set[int] = set()
    forward = [cause for cause in causes if cause.phase == "forward"]
    calls = {call.name: call for case in cases[:1] for call in case.ours.side.calls}
    while cases:
        case = cases.pop(0)  # it holds its tensors
        for rule in guarded(RULES, doubts):
            for fault in rule(case) or ():
                before = (cause for cause in forward if _has_made(cause, calls.get(cause.record), fault, case.ours))
                cause = next(before, None)
                if cause is not None:
                    if (inside := _cause_inside(forward, fault, case.ours)) and inside is not cause:
                        echoes.update([id(inside)] if inside.rule == "own_error" else [])
                    fault = fault._replace(call=calls[cause.record])
                elif (cause := _cause_inside(forward, fault, case.ours)) is None:
                    continue
                elif outside := [call for call in fault.makers if cause.module not in prefixes(call.module)]:
                    fault = fault._replace(
                        message=f"{fault.message}; it is made from a tensor of {outside[0].module or 'the root'}"
                    )
                faults[id(cause)].setdefault(fault.message, (rule.__name__, fault))
                if _is_superseded(cause, calls.get(cause.record), fault, case.ours):
                    superseded.add(id(cause))
    superseded |= {key for key in echoes if not faults[key]}
    return [_explained(cause, list(faults[id(cause)].values()), id(cause) not in superseded) for cause in causes]


def _calls(attention: Attention) -> list[Call]:
    leaves = [operand.leaf for operand in attention.operands.values()] + [term.leaf for term in attention.terms]
    joining = [attention.joined.call] if attention.joined else []
    return [*attention.calls, *joining, *(call for leaf in leaves for call in makers(attention.side, [leaf]))]


def _has_made(cause: Cause, call: Call | None, fault: AttentionFault, attention: Attention) -> bool:
    """Whether a cause outside the attention lies in the making of the mask or the table at fault."""
    if call is None or cause.module == fault.call.module or cause.module not in {own.module for own in fault.makers}:
        return False
    if call in fault.makers or not attention.is_within(cause.module):
        return True
    rows = (leaf for own in attention.side.calls for leaf in own.leaves if cause.row.startswith(own.name))
    return any(leaf.row == cause.row and maker(attention.side, leaf) in fault.makers for leaf in rows)


def _cause_inside(causes: list[Cause], fault: AttentionFault, attention: Attention) -> Cause | None:
    own = (call.module for call in (*attention.calls, *makers(attention.side, [attention.values.leaf])))
    for module in (fault.call.module, *filter(attention.is_within, own)):
        if found := [cause for cause in causes if cause.module == module]:
            return found[0]
    return None


def _is_superseded(cause: Cause, call: Call | None, fault: AttentionFault, attention: Attention) -> bool:
    """A cause stays if it names a setting or a weight, or lies in other code of its module."""
    if call is None or (cause.rule in _EXACT_RULES and Trait.REARRANGING not in attention.side.traits(call)):
        return False
    return call.kind == "module" or call in (fault.call, *_calls(attention))


def _explained(cause: Cause, faults: list[tuple[str, AttentionFault]], is_kept: bool) -> list[Cause]:
    found = [cause] if is_kept else []
    for rule, fault in faults:
        if not is_kept or fault.call.name != cause.record:
            found.append(_cause_of(fault, rule, cause))
        elif not any(numbers in cause.evidence.values() for numbers in fault.evidence.values()):
            found[0] = replace(found[0], message=f"{found[0].message}; {fault.message}")
    return found


def _cause_of(fault: AttentionFault, rule: str, cause: Cause) -> Cause:
    evidence = {key: cause.evidence[key] for key in ("bound", "terms") if key in cause.evidence}
    explained = replace(cause, message=fault.message, rule=rule, evidence={**evidence, **fault.evidence})
    if fault.call.name == cause.record:
        return explained
    ours, theirs = fault.call, fault.golden_call
    return replace(
        explained, record=ours.name, source=ours.source, golden_record=theirs.name, golden_source=theirs.source
    )
