"""Regroup modules where the runs divide the same weights differently, so that each has one counterpart."""

from collections import defaultdict
from collections.abc import Callable
from itertools import groupby

from msprobe_core.compare.align.match.shards import placement_of
from msprobe_core.compare.align.structure.outline import dotted, is_output
from msprobe_core.compare.align.structure.paths import numbers
from msprobe_core.compare.align.structure.pieces import Piece, copy_classes
from msprobe_core.compare.align.structure.run import Module, Pieces, Run, WeightVersions
from msprobe_core.ops.paths import without_wrappers


def number_experts(run: Run, other: Run) -> int:
    """Where each rank numbers its experts from 0, number them on. Returns into how many groups the ranks fall."""
    ours, theirs = _list_lengths(run), _list_lengths(other)
    if not any(ours[above] < theirs[above] for above in list(ours)):
        return 1
    held: dict[str, dict[int, dict[int, Piece]]] = defaultdict(lambda: defaultdict(dict))
    for rank, local, piece in run.held_weights():
        for above, number, _ in numbers(run.paths[rank, local]):
            if ours[without_wrappers(above)] < theirs[without_wrappers(above)]:
                held[above][number].setdefault(rank, piece)
    most = 1
    for above, members in held.items():
        pieces = max(members.values(), key=len)
        groups = dict(zip(pieces, copy_classes(list(pieces.values()))))
        count, length = max(groups.values()) + 1, ours[without_wrappers(above)]
        if count > 1 and count * length == theirs[without_wrappers(above)]:
            most = max(most, count)
            for (rank, local), path in run.paths.items():
                for prefix, number, below in numbers(path):
                    if prefix == above:
                        run.paths[rank, local] = dotted(above, str(number + groups.get(rank, 0) * length), below)
    return most


def _list_lengths(run: Run) -> dict[str, int]:
    lengths: dict[str, int] = defaultdict(int)
    for path in {*map(without_wrappers, run.paths.values())}:
        for above, number, _ in numbers(path):
            lengths[above] = max(lengths[above], number + 1)
    return lengths


def size_packed_weights(run: Run) -> None:
    """A layer that has packed its matrix for a kernel keeps an empty one. Its input and output show the shape."""
    for module in run.walk():
        empty = [weight for weight in module.weights.values() if not any(piece.size for piece in weight.pieces)]
        inputs, outputs = list(module.calls[0].inputs.values()), module.calls[0].outputs
        if len(empty) == 1 and not module.children and inputs and outputs and inputs[0].is_float:
            shape = (*outputs[0].shape[-1:], *inputs[0].shape[-1:])
            empty[0].pieces[:] = [piece.unread(shape) for piece in empty[0].pieces]


def absorb_wrapped(run: Run, other: Run) -> None:
    """A parallel layer may wrap a plain one and keep the bias itself. It is then one layer, as in the other run."""
    layers = {without_wrappers(layer.path): layer for layer in other.walk() if layer.weights and not layer.children}
    for module in run.walk():
        if module.children and (layer := layers.get(without_wrappers(module.path))):
            weights = [item for inner in module.walk() for item in inner.weights.items()]
            if len(dict(weights)) == len(weights) == len(layer.weights):
                module.weights, module.children = dict(weights), []


def whole_size(weight: WeightVersions) -> int:
    """The number of elements, counting copies once."""
    return sum(piece.size for piece in distinct(weight.pieces))


def distinct(pieces: list[Piece]) -> list[Piece]:
    keys = [(number, placement_of(piece).offsets) for number, piece in zip(copy_classes(pieces), pieces)]
    return list(dict(zip(keys, pieces)).values())


def fuse(siblings: list[Module], others: list[Module], is_free: Callable[[Module], bool]) -> dict[Module, Module]:
    """Join projections of one input that together are as large as one of `others`. Returns them by that module."""
    found = {}
    for fused in (other for other in others if is_free(other) and _matrix(other)):
        free = [module for module in siblings if is_free(module) and _matrix(module) and not module.parts]
        runs = [list(run) for _, run in groupby(free, _input_of)]
        spans = [
            run[start:stop] for run in runs for start in range(len(run)) for stop in range(len(run), start + 1, -1)
        ]
        fitting = (span for span in spans if sum(map(_matrix, span)) == _matrix(fused) and _are_alike(span, fused))
        if parts := next(fitting, None):
            found[fused] = siblings[siblings.index(parts[0])] = _fused(parts)
            siblings[:] = [module for module in siblings if module not in parts]
    return found


def _matrix(module: Module) -> int:
    """The size of the weight matrix of a module that is one projection; else 0."""
    matrices = [weight for weight in module.weights.values() if len(weight.pieces[0].shape) == 2]
    return whole_size(matrices[0]) if len(matrices) == 1 and not module.children else 0


def _input_of(module: Module) -> object:
    return next((piece.content for piece in module.calls[0].inputs.values()), module)


def _are_alike(parts: list[Module], fused: Module) -> bool:
    shapes = [
        {label: (len(weight.pieces), weight.pieces[0].shape[1:]) for label, weight in part.weights.items()}
        for part in parts
    ]
    return len(shapes[0]) == len(fused.weights) and all(shape == shapes[0] for shape in shapes)


def _fused(parts: list[Module]) -> Module:
    """It has no gradient of its input, since that of each part is only a share."""
    first = parts[0]
    path = "+".join([first.path, *(part.path.rpartition(".")[2] for part in parts[1:])])
    module = Module(path, first.number, first.calls, parts=parts)
    module.tensors = {place: pieces for place, pieces in first.tensors.items() if not is_output(place)}
    module.tensors |= _joined_outputs([part.tensors for part in parts])
    module.gradients = _joined_outputs([part.gradients for part in parts])
    for label in first.weights:
        weights = [part.weights[label] for part in parts]
        pieces = [Piece.joined(held, 0) for held in zip(*(weight.pieces for weight in weights))]
        module.weights[label] = WeightVersions(tuple(name for weight in weights for name in weight.names), pieces)
    return module


def _joined_outputs(parts: list[dict[str, Pieces]]) -> dict[str, Pieces]:
    return {
        place: {
            batch: [Piece.joined(held, -1) for held in zip(*(part[place][batch] for part in parts))] for batch in pieces
        }
        for place, pieces in parts[0].items()
        if is_output(place) and all(part.get(place, {}).keys() == pieces.keys() for part in parts)
    }
