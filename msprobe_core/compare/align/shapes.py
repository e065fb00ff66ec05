"""A quick look at one rank of each run: can they be compared as they are, or must the runs be aligned first?"""

from collections import Counter
from typing import NamedTuple

from msprobe_core.compare.pair.similarity import agree
from msprobe_core.dump.records import Call, Dump, Leaf, Tensor
from msprobe_core.numerics.dtypes import canonical_dtype, is_float


class OtherShape(NamedTuple):
    is_certain: bool
    """If not, the runs may well have one shape, and differ in their data or in a layer's size by a fault."""


def other_shape(target: Dump, golden: Dump, same_ranks: bool, same_steps: bool) -> OtherShape | None:
    """Either run may have made further passes, such as one to warm up, unless it has fewer steps for them."""
    worlds = [dump.environment.get("world_size") or 1 for dump in (target, golden)]
    if worlds[0] != worlds[1] and (not same_ranks or _shapes(target) != _shapes(golden)):
        return OtherShape(True)
    ours, theirs = _inputs(target), _inputs(golden)
    fewer, more, dumps = (
        (ours, theirs, (target, golden)) if len(ours) <= len(theirs) else (theirs, ours, (golden, target))
    )
    rest = iter(more)
    if not all(any(_is_equal(_data(inputs), leaf, dumps) for other in rest for leaf in other) for inputs in fewer):
        sizes = {leaf.size for other in more for leaf in other}
        return OtherShape(any(_data(inputs).size not in sizes for inputs in fewer))
    if ours and theirs and differ_in_axes(_data(ours[0]).tensor, _data(theirs[0]).tensor):
        return OtherShape(False)
    if (not same_steps and 0 < len(fewer) < len(more)) or (min(worlds) > 1 and _shapes(target) != _shapes(golden)):
        return OtherShape(False)
    return None


def differ_in_axes(ids: Tensor, other: Tensor) -> bool:
    """Whether one run is given its token ids flat, and the other as a batch."""
    return {len(ids.shape), len(other.shape)} == {1, 2} and not is_float(canonical_dtype(ids.dtype))


def _inputs(dump: Dump) -> list[list[Leaf]]:
    """The inputs of each call of the first outermost module."""
    outermost = [call for call in dump.calls if _is_module(call) and call.parent is None]
    inputs = (call.tensors("input", "kwargs") for call in outermost if call.module == outermost[0].module)
    return [leaves for leaves in inputs if leaves]


def _is_module(call: Call) -> bool:
    return call.kind == "module" and not call.is_backward


def _data(inputs: list[Leaf]) -> Leaf:
    """The first argument, or a keyword such as `input_ids`. Masks and positions may differ by a fault."""
    return next((leaf for leaf in inputs if "input" in leaf.path), inputs[0])


def _is_equal(leaf: Leaf, other: Leaf, dumps: tuple[Dump, Dump]) -> bool:
    if leaf.tensor.tally or other.tensor.tally:
        tally, other_tally = dumps[0].tally(leaf), dumps[1].tally(other)
        if tally and other_tally:
            return (leaf.size, tally, leaf.tensor.max) == (other.size, other_tally, other.tensor.max)
    if is_float(leaf.dtype) or not (leaf.fingerprint and other.fingerprint):
        return agree(leaf, other)
    return (leaf.size, leaf.fingerprint, leaf.tensor.max) == (other.size, other.fingerprint, other.tensor.max)


def _shapes(dump: Dump) -> tuple[Counter[int], set[int]]:
    """The sizes of the weights, and of the outputs of the modules that hold them."""
    firsts = {
        call.module if call.kind == "module" else call.name: call
        for call in reversed(dump.calls)
        if call.form.parameters
    }
    weights = Counter(leaf.size for call in firsts.values() for leaf in call.tensors("parameters"))
    return weights, {
        leaf.size for call in firsts.values() for leaf in call.tensors("output") if len(leaf.tensor.shape) > 2
    }
