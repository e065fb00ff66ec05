"""NaN and Inf that lie in memory with which nothing computes, such as the unwritten part of a buffer.

DeepSpeed cuts views from `torch.empty` buffers, fills some of them, and sends the padding along with its gradients.
"""

from collections.abc import Hashable
from typing import NamedTuple

from msprobe_core.compare.pair.run import RESULTS, STATE, is_collective, value_of
from msprobe_core.dump.records import Call, Dump, Leaf
from msprobe_core.ops.names import kernel_name
from msprobe_core.ops.traits import Trait, traits_of

# Further ops that only pick, arrange or write elements.
_MOVING = frozenset(
    "view viewas reshapeas flatten unflatten permute t chunk splitwithsizes asstrided slice concat where setitem"
    " indexcopy indexput scatter maskedscatter".split()
)
_FILLING = ("full", "fulllike", "newfull")


class _Lineage(NamedTuple):
    roots: frozenset[Hashable]
    """The values in which its NaN or Inf was first seen."""
    is_allocated: bool
    """Whether those are known to be uninitialised. Others may be a buffer that is older than the recording."""


def moves_values(call: Call) -> bool:
    name = kernel_name(call.op)
    moving = Trait.REARRANGING | Trait.CAST | Trait.OVERWRITING | Trait.ALLOCATING
    return call.kind == "api" and not is_collective(call) and (name in _MOVING or bool(traits_of(name) & moving))


def unused_nonfinite(dump: Dump) -> set[Hashable]:
    """The values whose NaN or Inf no call has computed, and that reach no computation, module output or weight."""
    lineages: dict[Hashable, _Lineage] = {}
    seen: set[Hashable] = set()
    used: set[Hashable] = set()
    allocations: set[tuple[int, str]] = set()
    for call in dump.calls:
        if Trait.UNINITIALISED in traits_of(call.op):
            allocations.update((leaf.size, leaf.dtype) for leaf in call.tensors(*RESULTS))
        bad = [leaf for leaf in call.leaves if leaf.is_tensor and leaf.nonfinite]
        if not bad:
            continue
        given = [leaf for leaf in bad if leaf.section not in RESULTS]
        made = [leaf for leaf in bad if leaf.section in RESULTS]
        if moves_values(call) and not call.is_backward:
            # A buffer that was written through a view looks like a new tensor.
            unseen = (leaf for leaf in given if value_of(leaf) not in seen)
            lineages.update((value_of(leaf), _root(leaf, (leaf.size, leaf.dtype) in allocations)) for leaf in unseen)
        inherited = [lineages[value_of(leaf)] for leaf in given if value_of(leaf) in lineages]
        fresh = [leaf for leaf in made if value_of(leaf) not in seen]
        if call.kind != "api":
            held = [leaf for leaf in bad if call.kind != "module" or leaf.section in (*RESULTS, *STATE)]
            used.update(root for leaf in held if value_of(leaf) in lineages for root in lineages[value_of(leaf)].roots)
        elif given and len(inherited) == len(given) and _carries(call, inherited):
            roots = frozenset().union(*(lineage.roots for lineage in inherited))
            joined = _Lineage(roots, all(lineage.is_allocated for lineage in inherited))
            lineages.update((value_of(leaf), joined) for leaf in fresh)
        elif given and made:
            used.update(root for lineage in inherited for root in lineage.roots)
        elif shows_uninitialised(call) or kernel_name(call.op) in _FILLING:
            lineages.update((value_of(leaf), _root(leaf, shows_uninitialised(call))) for leaf in fresh)
        seen.update(map(value_of, bad))
    return {value for value, lineage in lineages.items() if not lineage.roots & used}


def shows_uninitialised(call: Call) -> bool:
    """Whether its results are, or are cut from, memory that holds no values yet."""
    if Trait.UNINITIALISED in traits_of(call.op):
        return True
    overwrites = Trait.OVERWRITING in traits_of(call.op)
    return moves_values(call) and not overwrites and any(leaf.uninitialised for leaf in call.leaves)


def _root(leaf: Leaf, is_allocated: bool) -> _Lineage:
    return _Lineage(frozenset([value_of(leaf)]), is_allocated)


def _carries(call: Call, inherited: list[_Lineage]) -> bool:
    """Whether each element stays apart from the others. Padding is also scaled and sent with its buffer."""
    if moves_values(call):
        return True
    is_elementwise = is_collective(call) or Trait.ARITHMETIC in traits_of(kernel_name(call.op))
    return is_elementwise and all(lineage.is_allocated for lineage in inherited)
