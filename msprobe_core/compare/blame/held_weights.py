"""What one run's optimizer frames hold of each weight."""

from collections import defaultdict
from typing import Any, NamedTuple

from msprobe_core.compare.pair.run import Side
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.dump.schema import UNOBSERVED_UPDATE


class HeldWeight(NamedTuple):
    """A parameter from before its first update in a step until after its last."""

    call: Call
    before: Leaf
    gradient: Leaf | None
    after: Leaf | None
    settings: dict[str, tuple[str, Any]]
    state: dict[str, Leaf] | None = None
    """What the optimizer keeps for it, by name; None if that was not recorded."""
    has_other_code: bool = False
    """Whether code that no hook saw has changed it, beside an optimizer or in place of one."""
    stepped: tuple[Leaf, Leaf] | None = None
    """Its values before and after the optimizer's own step, if there was just one."""

    @property
    def is_observed(self) -> bool:
        """Whether an optimizer's step was seen, with the gradient and the settings."""
        return self.call.op != UNOBSERVED_UPDATE

    @property
    def gradient_scale(self) -> float:
        """The loss scale that a fused optimizer has yet to remove."""
        return float(self.call.settings.get("grad_scale") or 1.0)


def held_weights(side: Side) -> dict[str, HeldWeight]:
    """By path."""
    held: dict[str, HeldWeight] = {}
    for call in side.dump.calls:
        if call.kind == "optimizer":
            for path, later in _held_in(side, call).items():
                held[path] = _joined(held[path], later) if path in held else later
    return held


def _joined(first: HeldWeight, later: HeldWeight) -> HeldWeight:
    """The frame of an unobserved update spans the optimizers' frames that come before it."""
    if not later.is_observed and not first.has_other_code:
        return first._replace(before=later.before, after=later.after, has_other_code=True)
    if later.is_observed and not first.is_observed:
        return later._replace(before=first.before, has_other_code=True)
    return first._replace(after=later.after, stepped=None)


def _held_in(side: Side, call: Call) -> dict[str, HeldWeight]:
    settings = {}
    for group in call.groups:
        settings.update(dict.fromkeys(group.parameters, side.vocabulary.canonical(call, group.settings)))
    gradients = {leaf.label: leaf for leaf in call.tensors("gradients")}
    after = {leaf.label: leaf for leaf in call.tensors("parameters_after")}
    states: dict[str, dict[str, Leaf]] = defaultdict(dict)
    for leaf in call.tensors("optimizer_state"):
        path, _, name = leaf.label.rpartition(".")
        states[path][name] = leaf
    return {
        leaf.label: HeldWeight(
            call=call,
            before=leaf,
            gradient=gradients.get(leaf.label),
            after=after.get(leaf.label),
            settings=settings.get(leaf.label, {}),
            state=None if call.form.optimizer_state is None else states[leaf.label],
            has_other_code=call.op == UNOBSERVED_UPDATE,
            stepped=(leaf, after[leaf.label]) if call.op != UNOBSERVED_UPDATE and leaf.label in after else None,
        )
        for leaf in call.tensors("parameters")
    }
