"""The golden run's module calls, and the saved tensors at their boundaries."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Call, Dump, Leaf
from msprobe_core.errors import MsprobeError
from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.guard import WarnOnce

INPUTS = ("input", "kwargs")
GRADIENT = ".grad"
"""Added to a tensor's row, it names that tensor's gradient."""

_SMALL, _MOST_KEPT = 1 << 20, 256 << 20  # bytes
_RECORD_AGAIN = "Record it again with `msprobe run --task tensor`, at level L0 or mix."


class Match(NamedTuple):
    """The golden value that stands for one of this run's."""

    record: str
    row: str
    axes: tuple[int, ...] = ()


class GoldenRun:
    """One step of one rank."""

    def __init__(self, dump: Dump, sources: Mapping[str, Iterable[str]] | None = None) -> None:
        """`sources` has, by the path of a module of the other run, the golden modules that its weights came from."""
        self.dump, self._sources = dump, sources or {}
        self.calls = list(_modules([call for call in dump.calls if call.parent is None]))
        """In the order of their beginnings."""
        self.leaves: dict[str, Leaf] = {}
        """The saved tensors by row."""
        for call in dump.calls:
            if call.kind == "parameters_grad":
                self.leaves.update((leaf.row, leaf) for leaf in call.leaves if leaf.data_name)
        recomputed = _recomputed_gradients(dump)
        for call in self.calls:
            self.leaves.update((leaf.row, leaf) for leaf in call.tensors(*INPUTS, "output") if leaf.data_name)
            for backward in (call.backward or recomputed.get(_identity(call), []))[:1]:
                self._add_gradients(call, backward)
        if not self.calls:
            raise MsprobeError(f"The golden dump in {dump.folder} has no module calls. {_RECORD_AGAIN}")
        if not self.leaves:
            first = self.calls[0]
            raise MsprobeError(
                f"The golden dump in {dump.folder} has no tensors to give to {first.module or first.op} or any other"
                f" module. {_RECORD_AGAIN}"
            )
        self._small: dict[str, Array] = {}
        self._kept_bytes = 0
        self._weights: dict[Call, dict[str, int]] = {}

    def saved(self, call: Call, *sections: str) -> list[Leaf]:
        return [leaf for leaf in call.tensors(*sections) if leaf.row in self.leaves]

    def load(self, row: str) -> Array:
        """Small tensors are kept, since opening a file costs more than all that is then done with them."""
        leaf = self.leaves[row]
        key = leaf.origin or row
        if key in self._small:
            return self._small[key]
        try:
            values = self.dump.load(leaf).reshape(leaf.shape)
        except (OSError, ValueError) as error:
            raise MsprobeError(
                f"The golden tensor {leaf.data_name} of {leaf.call.module or leaf.call.op} in {self.dump.folder} cannot"
                f" be read: {error}. Copy the whole dump, or record it again."
            ) from None
        if values.nbytes <= _SMALL and self._kept_bytes < _MOST_KEPT:
            values = self._small[key] = values.copy()
            self._kept_bytes += values.nbytes
        return values

    def stand_in(self, row: str, values: Array, golden: Array) -> Array:
        """What a recorded run goes on with, in place of its own values in this row."""
        return golden

    def is_input(self, row: str) -> bool:
        """Whether an output is one of its call's inputs, unchanged."""
        leaf = self.leaves[row]
        return any(given.origin == leaf.origin for given in leaf.call.tensors(*INPUTS))

    def holds_sources(self, call: Call, path: str) -> bool:
        """False if the other run's module was filled with weights from outside this call's module."""
        return not call.module or all(f"{own}.".startswith(f"{call.module}.") for own in self._sources.get(path, ()))

    def modules_inside(self, call: Call) -> list[Call]:
        return [child for child in call.children if child.kind == "module"]

    def weights(self, call: Call) -> dict[str, int]:
        """The size of the parameters of each module that ran within the call, by path."""
        if call not in self._weights:
            sizes = self._weights[call] = {call.module: sum(leaf.size for leaf in call.tensors("parameters"))}
            for child in self.modules_inside(call):
                sizes.update(self.weights(child))
        return self._weights[call]

    def _add_gradients(self, call: Call, backward: Call) -> None:
        """Only those that are the call's own.

        A dump has the whole gradient of an output, which is more than what came from outside the call if the output
        is one of its inputs, or was used inside it on the way to another output.
        """
        paths = backward.gradient_of or {}
        gradients = {
            paths[leaf.section][int(leaf.path.rpartition(".")[2])]: leaf
            for leaf in backward.tensors("input", "output")
            if leaf.data_name and paths
        }
        inputs, outputs = call.tensors(*INPUTS), [leaf for leaf in call.tensors("output") if leaf.path in gradients]
        mixed = {leaf.origin for leaf in inputs} & {leaf.origin for leaf in outputs}
        if len(outputs) > 1:
            used = {leaf.origin for child in call.children for leaf in child.tensors(*INPUTS)}
            mixed |= {leaf.origin for leaf in outputs if leaf.origin in used or not self.dump.holds("inner_ops")}
        for leaf in (*inputs, *outputs):
            if leaf.path in gradients and leaf.origin not in mixed:
                self.leaves[leaf.row + GRADIENT] = gradients[leaf.path]


class GoldenSteps:
    """The steps and ranks of a golden dump. One without tensors is refused at once, before the run begins."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._places = {(place.step, place.rank): place.path for place in find_dumps(path)}
        first = min(self._places)
        self._latest = first, GoldenRun(read_dump(self._places[first]))
        self._warn_once = WarnOnce()

    def get(self, step: int, rank: int) -> GoldenRun | None:
        if (step, rank) not in self._places:
            self._warn_once("absent", f"{self._path} has no step {step} of rank {rank}, so no input is replaced there.")
            return None
        if self._latest[0] != (step, rank):
            self._latest = (step, rank), GoldenRun(read_dump(self._places[step, rank]))
        return self._latest[1]


def _modules(calls: Iterable[Call]) -> Iterator[Call]:
    for call in calls:
        if not (call.is_backward or call.is_recompute or call.in_backward):
            if call.kind == "module":
                yield call
            yield from _modules(call.children)


def _recomputed_gradients(dump: Dump) -> dict[object, list[Call]]:
    """Under reentrant checkpointing only the second run of a call has gradients."""
    gradients: dict[object, list[Call]] = defaultdict(list)
    for call in dump.calls:
        if call.kind == "module" and call.is_recompute:
            gradients[_identity(call)] += call.backward
    return gradients


def _identity(call: Call) -> object:
    return call.module, *(leaf.statistics for leaf in call.tensors(*INPUTS))
