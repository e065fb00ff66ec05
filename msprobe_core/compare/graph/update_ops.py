"""The ops between the gradients and the new weights whose own values prove nothing. The update is judged instead."""

from collections.abc import Hashable, Iterator

from msprobe_core.compare.pair.pairing import Pairing
from msprobe_core.compare.pair.run import INPUTS, Side, value_of
from msprobe_core.dump.records import Call
from msprobe_core.dump.schema import UNOBSERVED_UPDATE
from msprobe_core.ops.traits import Trait


def update_ops(pairing: Pairing) -> set[Call]:
    """Of the target."""
    if not pairing.has_updates:
        return set()
    ops = list(_after_backward(pairing.target))
    # Adam makes a full step of a gradient that is only noise, also where it is written by hand.
    is_by_hand = any(call.op == UNOBSERVED_UPDATE for call in pairing.target.dump.calls)
    if is_by_hand:
        return set(ops)
    return {*_with_padding(pairing.target, ops), *_on_buffers(pairing.target, ops)}


def _after_backward(side: Side) -> Iterator[Call]:
    """The ops outside the model that follow a backward pass, and use nothing that the model returned."""
    from_model: set[Hashable] = set()
    has_gradients = False
    for call in side.dump.calls:
        if call.is_backward or call.prefix == "Func":
            has_gradients = True
        elif call.kind in ("api", "module") and call.parent is None:
            if call.kind == "module" or _uses(call, from_model):
                from_model.update(map(value_of, call.tensors("output")))
            elif has_gradients and not call.backward:
                yield call


def _with_padding(side: Side, ops: list[Call]) -> Iterator[Call]:
    """ZeRO-3 pads the gradients with uninitialised memory before it reduces them."""
    padded: set[Hashable] = set()
    for call in ops:
        pads = side.op(call) == "cat" and any(leaf.tensor.uninitialised for leaf in call.tensors(*INPUTS))
        if pads or _uses(call, padded):
            padded.update(map(value_of, call.tensors("output")))
            yield call


def _on_buffers(side: Side, ops: list[Call]) -> Iterator[Call]:
    """ZeRO-2 fills a `torch.empty` bucket in parts. After a write through a view, only its size identifies it."""
    buffers: set[tuple[int, str]] = set()
    for call in ops:
        if side.traits(call) & Trait.UNINITIALISED:
            buffers.update((leaf.size, leaf.dtype) for leaf in call.tensors("output"))
        elif any((leaf.size, leaf.dtype) in buffers for leaf in call.tensors(*INPUTS)):
            yield call


def _uses(call: Call, values: set[Hashable]) -> bool:
    return any(value_of(leaf) in values for leaf in call.tensors(*INPUTS))
