"""Say where a finding lies and why."""

from collections.abc import Mapping
from typing import NamedTuple

from msprobe_core.compare.blame.search import Finding
from msprobe_core.compare.comparators import Objection
from msprobe_core.compare.graph.forward import ForwardTrace
from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.pair.run import INPUTS, STATE, Side, changes_nothing, is_collective, is_idle, value_of
from msprobe_core.compare.rules.stack_modules import module_from_stack
from msprobe_core.compare.rules.symptoms import Symptoms, named
from msprobe_core.compare.verdict import Cause
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.numerics.dtypes import is_float
from msprobe_core.ops.traits import Trait, traits_of


class Site(NamedTuple):
    """The target's forward call that is blamed."""

    call: Call
    module: str
    source: str
    reason: str = ""


class Explainer:
    def __init__(self, trace: ForwardTrace, objections: Mapping[Call, list[Objection]], loss_scale: float) -> None:
        self._symptoms = Symptoms(trace, loss_scale)
        self._trace = trace
        self._pairing = trace.pairing
        self._objections = objections

    def cause(self, finding: Finding) -> Cause:
        seen = finding.seen
        holder = finding.holder
        site = self._site(seen) if holder is None else Site(holder, holder.module, holder.source)
        objections = self._objections_near(site.call, seen)
        decisive = [objection.message for objection in objections if objection.decisive]
        hints = decisive or [objection.message for objection in objections[:2]]
        if seen.role in ("weight", "state"):
            clauses = [self._symptoms.difference(seen), finding.reason]
        elif finding.reason:
            clauses = [finding.reason, self._symptoms.cast(seen)]
        elif decisive:
            clauses = decisive
        else:
            clauses = [
                *hints,
                self._symptoms.unturned(seen) or self._symptoms.untied(seen) or site.reason,
                self._symptoms.cast(seen),
                self._symptoms.difference(seen, brief=bool(hints or site.reason)),
            ]
        if site.call.region == "clip_grad":
            clauses.append("this is in the clipping of gradients")
        other = self._pairing.partner.get(site.call)
        record, golden_record = (self._record(call, seen) for call in (site.call, other))
        return Cause(
            phase=seen.phase,
            module=site.module or ("" if site.call.record.module is not None else module_from_stack(site.call.stack)),
            record=record or "",
            golden_record=golden_record,
            source=site.source,
            golden_source=other.source if other and site.source == site.call.source else self._golden_source(seen),
            input_error=min(seen.inherited, 2.0),
            output_error=seen.error,
            method=seen.difference.method,
            row=seen.target.row if seen.target else "",
            golden_row=seen.golden.row if seen.golden else "",
            message="; ".join(dict.fromkeys(filter(None, clauses))),
        )

    @staticmethod
    def _record(call: Call | None, seen: Observation) -> str | None:
        if call is None:
            return None
        return (call.backward[0] if seen.phase == "backward" and call.backward else call).name

    def _golden_source(self, seen: Observation) -> str:
        return self._pairing.partner[seen.call].source

    def _objections_near(self, call: Call, seen: Observation) -> list[Objection]:
        """Those of the module around the call first, since users set them there; else the call's own."""
        if seen.phase == "backward":  # the results agreed, so only a setting of the call itself can matter
            return self._objections.get(call, []) if seen.role != "passed" and not seen.inherited else []
        module = call if call.kind != "api" else call.parent
        wide = self._objections.get(module, []) if module is not None else []
        own = self._objections.get(call, []) or (self._objections.get(seen.call, []) if seen.role == "result" else [])
        if module is not None and any(child.kind == "module" for child in module.children):
            wide = [objection for objection in wide if objection.decisive]
        if any(one.decisive for one in wide):
            return wide
        return [*wide, *own] if all(one.message.startswith("argument ") for one in own) else own

    def _site(self, seen: Observation) -> Site:
        call = seen.call
        if seen.target is None or seen.golden is None:
            return self._absent_gradient(seen)
        if seen.role != "passed":
            return Site(call, call.module, call.source, self._nature(call, seen))
        lone = [node.lone for node in seen.bridge() if node.lone is not None]
        # Those in the module where the difference shows come first: an unpaired mask from outside reaches them all.
        around = {seen.scope, self._pairing.partner.get(seen.scope) if seen.scope else None}
        ours, theirs = self._lone_calls([one for one in lone if around.intersection(one.ancestors())] or lone)
        if ours or theirs:
            return self._lone_site(seen, ours, theirs)
        at_exit = seen.scope is call
        owner = call if at_exit else call.parent
        if owner is None and seen.phase == "forward":
            which = f" in {seen.leaf.label}" if seen.leaf.label not in (seen.leaf.path, "input") else ""
            return Site(call, call.module, call.source, self._wiring(seen) or f"the input data differs{which}")
        if seen.phase == "backward" and not at_exit and self._pairing.target.sees_every_op:
            return Site(
                call, call.module, call.source, "the gradient of its output is changed on the way, as by a hook"
            )
        if owner is None:
            return Site(call, call.module, call.source, "the loss, or its scale, differs")
        where = "after its last submodule" if at_exit else f"before it calls {named(call)}"
        if seen.phase == "backward":
            where = "on the way to its input" if at_exit else f"after the call of {named(call)}"
        elif not at_exit and self._pairing.target.sees_every_op and not any(self._makers(seen)):
            origin = "a tensor that the model keeps" + ", or input data" * (not owner.leaves)
            return Site(owner, owner.module, call.source, f"{named(call)} is given {origin}, and that differs")
        if wiring := self._wiring(seen):
            owner = owner if owner.leaves else self._wirer(seen, owner)
        return Site(owner, owner.module, call.source, wiring or f"the difference arises in its own code, {where}")

    def _makers(self, seen: Observation) -> tuple[Leaf | None, Leaf | None]:
        """The output in which the value first appears, in each run."""
        return (
            seen.target and self._pairing.target.producers.get(value_of(seen.target)),
            seen.golden and self._pairing.golden.producers.get(value_of(seen.golden)),
        )

    def _wirer(self, seen: Observation, user: Call) -> Call:
        """At level L1 a wrong argument shows only at an op. The module that chose it holds one of its makers too."""
        around = {outer for made in self._makers(seen) if made for outer in made.call.ancestors()}
        chain = (user, *user.ancestors())
        return next((one for one in chain if one in around or self._pairing.partner.get(one) in around), user)

    def _nature(self, call: Call, seen: Observation) -> str:
        if Trait.RANDOM in traits_of(self._pairing.target.op(call)) and seen.phase == "forward":
            return "it draws other random numbers (seed_all(rm_dropout=True) turns dropout off)"
        return "the communication gives another result from the same contributions" if is_collective(call) else ""

    def _lone_calls(self, lone: list[Call]) -> tuple[list[Call], list[Call]]:
        """Those that have no partner, by run and in its order, without the ops that both runs have."""
        pairing = self._pairing
        in_target = {call for call in lone if self._is_target(call)}
        ours = sorted({call for call in in_target if self._stands_alone(call)}, key=lambda call: call.index)
        theirs = sorted({*lone} - in_target - pairing.reverse.keys(), key=lambda call: call.index)
        names, other_names = set(map(pairing.target.op, ours)), set(map(pairing.golden.op, theirs))
        ours = _telling(ours, [pairing.target.op(call) for call in ours], other_names)
        return ours, _telling(theirs, [pairing.golden.op(call) for call in theirs], names)

    def _stands_alone(self, call: Call) -> bool:
        """Whether a target call has no partner, or one that does nothing."""
        other = self._pairing.partner.get(call)
        return other is None or not (is_idle(call) or Trait.REARRANGING in traits_of(self._pairing.target.op(call)))

    def _is_target(self, call: Call) -> bool:
        calls = self._pairing.target.dump.calls
        return call.index < len(calls) and calls[call.index] is call

    def _lone_site(self, seen: Observation, ours: list[Call], theirs: list[Call]) -> Site:
        names, other_names = _listed(ours), _listed(theirs)
        if ours and theirs:
            reason = f"it computes {names} where the golden run computes {other_names}"
        else:
            reason = f"only this run computes {names}" if ours else f"only the golden run computes {other_names}"
        if not ours and (skipped := _innermost_around(theirs)) and skipped not in self._pairing.reverse:
            reason += f", in {named(skipped)}"
        around = seen.scope
        if around is seen.call and self._pairing.partner[around] not in self._pairing.golden.children:
            return Site(around, around.module, around.source)  # the golden module does it all in unrecorded code
        holder = _innermost_around(ours) if ours else None
        if holder is not None and holder.module != ours[0].module:  # several layers: no one of them is to blame
            return Site(holder, holder.module, holder.source, reason)
        if ours and not (theirs and around is seen.call and ours[0].module == around.module):
            return Site(ours[0], ours[0].module, ours[0].source, reason)
        if not ours:
            inside = [self._pairing.reverse[call] for call in theirs[0].ancestors() if call in self._pairing.reverse]
            around = inside[0] if inside else None
        if around is None:
            return Site(seen.call, "", seen.call.source, reason)
        line = ours[0].source if ours else seen.call.source if seen.call.parent is around else around.source
        return Site(around, around.module, line, reason)

    def _wiring(self, seen: Observation) -> str:
        ours, theirs = self._makers(seen)
        if seen.phase != "forward" or ours is None or theirs is None or ours.call is seen.call:
            return ""
        if theirs.call is self._pairing.partner[seen.call]:
            return f"it returns the output of {named(ours.call)} as it is, where the golden run computes more"
        verb = "returns" if seen.scope is seen.call else f"gives {named(seen.call)}"
        return f"it {verb} {_made_by(ours)}, where the golden run has {_made_by(theirs)}"

    def _absent_gradient(self, seen: Observation) -> Site:
        """Trace a gradient that one run lacks back to the call that took a tensor out of the graph."""
        where = "here" if seen.target is None else "in the golden run"
        side = self._pairing.target if seen.target is None else self._pairing.golden
        leaf = seen.subject
        if leaf is not None and seen.target is not None:
            leaf = next((other for one, other in self._pairing.leaves(leaf.call) if one is leaf), None)
        if leaf is not None and (leaf.section in STATE or ".parameters." in leaf.origin):
            return Site(seen.call, seen.call.module, seen.call.source, f"{leaf.label} gets no gradient {where}")
        culprit = None
        pending = [] if leaf is None or leaf.requires_grad else [leaf]
        for leaf in pending:
            made = side.producers.get(value_of(leaf))
            inputs = [one for one in made.call.tensors(*INPUTS, "parameters") if is_float(one.dtype)] if made else []
            is_cut = leaf.requires_grad is False  # MindSpore says it only of parameters
            if made and is_cut and any(one.requires_grad for one in inputs):
                culprit = made.call
                break
            pending += inputs if len(pending) < 200 else []
        if culprit is None and (frozen := self._frozen(pending, side)):
            call = frozen.call
            name = frozen.leaf.label if frozen.leaf.section in STATE else "its weight"
            return Site(call, call.module, call.source, f"{name} gets no gradient {where}")
        if culprit is None:
            call = seen.scope if seen.role == "passed" and seen.scope else seen.call
            call = seen.call.parent or call if pending and seen.call.kind != "api" and call is seen.call else call
            return Site(call, call.module, seen.call.source, f"the gradient is cut {where}")
        chain = (
            call if seen.target is None else self._pairing.reverse.get(call) for call in [culprit, *culprit.ancestors()]
        )
        call = next(filter(None, chain), seen.call)
        return Site(call, call.module, call.source, f"{culprit.op} cuts the gradient {where}")

    def _frozen(self, leaves: list[Leaf], side: Side) -> Observation | None:
        """The weight among one run's tensors that only the other run trains."""
        values = set(map(value_of, leaves))
        for seen in self._trace.observations if values else ():
            if seen.role in ("weight", "state") and seen.target and seen.golden:
                own, other = (seen.target, seen.golden)[:: 1 if side is self._pairing.target else -1]
                trained = own.requires_grad, other.requires_grad
                if trained == (False, True) and value_of(own) in values:
                    return seen
        return None


def _made_by(leaf: Leaf) -> str:
    """The outermost call that returns the value, which users know better than the op inside it."""
    call = leaf.call
    for outer in call.ancestors()[:1]:
        if any(value_of(one) == value_of(leaf) for one in outer.tensors("output")):
            return f"the output of {named(outer)}"
    return f"the output of {call.name.removesuffix('.forward')}"


def _telling(calls: list[Call], names: list[str], other_names: set[str]) -> list[Call]:
    """The calls that say most: those of ops that the other run lacks here, and that compute something."""
    own = [(call, name) for call, name in zip(calls, names) if name not in other_names] or list(zip(calls, names))
    return [call for call, name in own if Trait.REARRANGING not in traits_of(name) and not _is_inert(call)] or [
        call for call, _ in own
    ]


def _is_inert(call: Call) -> bool:
    return changes_nothing(call) and all(map(changes_nothing, call.backward))


def _innermost_around(calls: list[Call]) -> Call | None:
    """The innermost module that is, or holds, each of the calls."""
    chains = [[one for one in (call, *call.ancestors()) if one.kind == "module"] for call in calls]
    return next((module for module in chains[0] if all(module in chain for chain in chains)), None)


def _listed(calls: list[Call]) -> str:
    names = list(dict.fromkeys(named(call) if call.kind == "api" else call.op for call in calls))
    return ", ".join(names[:4]) + (" and more" if len(names) > 4 else "")
