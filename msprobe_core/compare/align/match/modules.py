"""Pair the modules of two runs by the ordinary pairing, from what no layout changes: names, order and whole weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from msprobe_core.compare.align.match.heads import adopt_head
from msprobe_core.compare.align.match.regrouping import absorb_wrapped, distinct, fuse, size_packed_weights, whole_size
from msprobe_core.compare.align.structure.outline import dotted
from msprobe_core.compare.align.structure.run import Module, Pieces, Run, WeightVersions
from msprobe_core.compare.pair.pairing import Overrides, Pairing
from msprobe_core.compare.pair.run import Side
from msprobe_core.compare.pair.similarity import bare_path
from msprobe_core.compare.pair.vocabulary import Vocabulary
from msprobe_core.dump.names import parse_name
from msprobe_core.dump.records import Call, Node, Record, Tensor
from msprobe_core.ops.paths import without_wrappers
from msprobe_core.plugins import Plugins


@dataclass(frozen=True)
class Counterpart:
    module: Module
    labels: dict[str, str]
    """The golden label of each of the target's weights."""


def pair_modules(
    target: Run, golden: Run, plugins: Plugins, overrides: Callable[[Side, Side], Overrides] | None
) -> dict[Module, Counterpart]:
    """By the target's module. Wrapped and separate projections are first regrouped as the other run has them."""
    for run, other_run in ((target, golden), (golden, target)):
        size_packed_weights(run)
        absorb_wrapped(run, other_run)
    heads = adopt_head(target, golden) or {inner: outer for outer, inner in adopt_head(golden, target).items()}
    pairs = _pair(target, golden, plugins, overrides, heads)
    alike = {module: other.module for module, other in pairs.items() if _size(module) == _size(other.module)}
    settled = {*alike, *alike.values(), *heads, *heads.values()}
    families = [
        (target.roots, golden.roots),
        *((module.children, other.module.children) for module, other in pairs.items()),
    ]
    fused: dict[Module, Module] = {}
    for ours, theirs in families:
        fused |= fuse(theirs, ours, lambda module: module not in settled)
        fused |= {joined: other for other, joined in fuse(ours, theirs, lambda module: module not in settled).items()}
    if fused:
        pairs = _pair(target, golden, plugins, overrides, heads | fused)
    return {module: other for module, other in pairs.items() if not _takes_more(module, other.module)}


def _takes_more(module: Module, other: Module) -> bool:
    """Whether one keeps the width of its input and the other divides it, as an activation with its product does.

    They are then other functions, and are left to the modules around them.
    """
    ratios = set()
    for side in (module, other):
        call = side.calls[0]
        given, made = ([piece for piece in end if piece.is_float] for end in (call.inputs.values(), call.outputs))
        if side.weights or side.children or len(given) != 1 or len(made) != 1 or not made[0].size:
            return False
        ratios.add(given[0].size / made[0].size)
    return len(ratios) == 2 and min(ratios) == 1


def layer_outputs(counterparts: dict[Module, Counterpart]) -> list[tuple[Pieces, Pieces]]:
    pairs = ((module, other.module) for module, other in counterparts.items() if module.weights)
    outputs = ((ours.tensors.get("output.0"), theirs.tensors.get("output.0")) for ours, theirs in pairs)
    return [(ours, theirs) for ours, theirs in outputs if ours and theirs]


def record_name(module: Module, direction: str = "forward") -> str:
    name = parse_name(module.calls[0].name)
    return dotted(name.prefix, module.path, name.op, direction, str(module.number))


def _size(module: Module) -> int:
    return max(map(whole_size, module.weights.values()), default=0)


def _pair(
    target: Run,
    golden: Run,
    plugins: Plugins,
    overrides: Callable[[Side, Side], Overrides] | None,
    known: dict[Module, Module],
) -> dict[Module, Counterpart]:
    modules: dict[Call, Module] = {}
    ours, theirs = (_skeleton(run, modules, plugins) for run in (target, golden))
    calls = {module: call for call, module in modules.items()}
    given = overrides(ours, theirs) if overrides else Overrides()
    partners = {calls[module]: calls[other] for module, other in known.items()}
    pairing = Pairing(ours, theirs, Overrides({**given.calls, **partners}, given.rows))
    pairs = {
        modules[call]: Counterpart(
            modules[other], {leaf.label: partner.label for leaf, partner in pairing.leaves(call)}
        )
        for call, other in pairing.partner.items()
    }
    # Replicas with different weights are assembled like shards, so their sizes do not match. Pair those by name.
    spare = {(bare_path(call), call.number): modules[call] for call in theirs.calls if call not in pairing.reverse}
    for module in (modules[call] for call in ours.calls if call not in pairing.partner and call.leaves):
        if other := spare.pop((without_wrappers(module.path), module.number), None):
            pairs[module] = Counterpart(other, {label: label for label in module.weights if label in other.weights})
    return pairs


def _skeleton(run: Run, modules: dict[Call, Module], plugins: Plugins) -> Side:
    calls: list[Call] = []

    def add(module: Module) -> Call:
        children = [add(child) for child in module.children]
        weights: Node = {label: flattened(weight) for label, weight in module.weights.items()}
        call = Call.of(record_name(module), Record(parameters=weights, module=module.path))
        call.index, call.children, modules[call] = len(calls), children, module
        for child in children:
            child.parent = call
        calls.append(call)
        return call

    for root in run.roots:
        add(root)
    dump = replace(run.files, calls=calls)
    return Side(dump, Vocabulary(plugins.api_registries(dump.framework)), with_apis=False)


def flattened(weight: WeightVersions) -> Tensor:
    """The statistics of a whole weight, which do not depend on how its shards fit together."""
    pieces = [part for piece in distinct(weight.pieces) for part in piece.parts or [piece] if part.size]
    tensors, size = [piece.tensor for piece in pieces], sum(piece.size for piece in pieces)
    first = weight.pieces[0].tensor
    if not tensors or any(tensor.max is None or tensor.min is None for tensor in tensors):
        return Tensor(first.type, first.dtype, (size,))
    return Tensor(
        first.type,
        first.dtype,
        (size,),
        max=max(tensor.max or 0 for tensor in tensors),
        min=min(tensor.min or 0 for tensor in tensors),
        mean=sum((piece.tensor.mean or 0) * piece.size for piece in pieces) / size,
        norm=math.hypot(*(tensor.norm or 0 for tensor in tensors)),
        requires_grad=first.requires_grad,
    )
