"""Change saved tensors before they are compared: undo a quantiser's rotation, and zero rows that were not computed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from msprobe_core.dump.records import Call, Dump, Leaf, Plain, Tensor
from msprobe_core.dump.tensors.pt import read_pt
from msprobe_core.errors import MsprobeError
from msprobe_core.io.documents import read_document
from msprobe_core.io.settings import parse_settings
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.summary import summarise
from msprobe_core.ops.valid_rows import count_valid_rows

Change = Callable[[Array], Array]
_Map = dict[str, list[str] | str | None]
"""By the file of a matrix, the `data_name`s that it multiplies."""


class _OneSide(msgspec.Struct):
    target_tensor_map: _Map = {}
    golden_tensor_map: _Map = {}


class _BothSides(msgspec.Struct):
    left_target_tensor_map: _Map = {}
    right_target_tensor_map: _Map = {}
    left_golden_tensor_map: _Map = {}
    right_golden_tensor_map: _Map = {}


class _PostprocessConfig(msgspec.Struct):
    right_matmul: _OneSide = msgspec.field(default_factory=_OneSide)
    left_matmul: _OneSide = msgspec.field(default_factory=_OneSide)
    left_right_matmul: _BothSides = msgspec.field(default_factory=_BothSides)


@dataclass
class _ChangedDump(Dump):
    changes: dict[str, list[Change]] = field(default_factory=dict)
    """By `data_name`."""

    def load(self, leaf: Leaf) -> Array:
        array = super().load(leaf)
        for change in self.changes.get(leaf.data_name, ()):
            array = change(array)
        return array


def postprocessed(dump: Dump, side: str, config: Path | None) -> Dump:
    """`side` is `target` or `golden`. A change reaches every row that holds the same tensor, and its statistics."""
    changes = _products(config, side) if config else {}
    if changes and not any(leaf.data_name in changes for call in dump.calls for leaf in call.leaves):
        raise MsprobeError(f"{config} names no tensor file of {dump.folder}. Give `data_name`s of a `tensor` dump.")
    for call in (call for call in dump.calls if call.prefix == "NPU" and not call.is_backward):
        if (rows := count_valid_rows(call.op, partial(_keyword, dump, call))) is not None:
            for leaf in (leaf for leaf in call.tensors("output") if leaf.data_name and leaf.shape):
                changes.setdefault(leaf.data_name, []).insert(0, partial(_zero_from, rows))
    if not changes:
        return dump
    changed = _ChangedDump(**vars(dump), changes=changes)
    leaves = [(call, index, leaf) for call in dump.calls for index, leaf in enumerate(call.leaves) if leaf.data_name]
    by_origin = {leaf.origin: changes[leaf.data_name] for *_, leaf in leaves if leaf.data_name in changes}
    for call, index, leaf in leaves:
        if steps := changes.get(leaf.data_name) or (leaf.origin and by_origin.get(leaf.origin)):
            changes[leaf.data_name] = steps
            described = msgspec.structs.replace(leaf, tensor=_describe(changed, leaf))
            call.leaves = (*call.leaves[:index], described, *call.leaves[index + 1 :])
    return changed


def _products(path: Path, side: str) -> dict[str, list[Change]]:
    config = parse_settings(read_document(path), _PostprocessConfig, str(path))
    changes: dict[str, list[Change]] = {}
    for hand, section in (("left", config.left_matmul), ("right", config.right_matmul)):
        for files in (
            getattr(section, f"{side}_tensor_map"),
            getattr(config.left_right_matmul, f"{hand}_{side}_tensor_map"),
        ):
            for file, names in files.items():
                matrix = _read_matrix(Path(file) if Path(file).exists() else path.parent / file)
                for name in [names] if isinstance(names, str) else names or ():
                    changes.setdefault(name, []).append(partial(_multiply, matrix, hand == "left"))
    return changes


def _read_matrix(path: Path) -> Array:
    try:
        return np.asarray(read_pt(path) if path.suffix == ".pt" else np.load(path, allow_pickle=False), np.float64)
    except (ValueError, EOFError, TypeError) as error:
        raise MsprobeError(f"{path} is not a matrix in .npy or .pt ({error}). Save it again.") from None


def _multiply(matrix: Array, from_left: bool, array: Array) -> Array:
    wide = array.astype(np.float64)
    return (matrix @ wide if from_left else wide @ matrix).astype(array.dtype if "float" in array.dtype.name else "f4")


def _zero_from(rows: int, array: Array) -> Array:
    array = np.array(array)
    array[max(rows, 0) :] = 0
    return array


def _keyword(dump: Dump, call: Call, name: str) -> Any:
    leaves = [leaf for leaf in call.leaves if leaf.label.partition(".")[0] == name]
    if not leaves or leaves[0].is_tensor:
        return dump.load(leaves[0]) if leaves and leaves[0].data_name else None
    is_single = isinstance(leaves[0].plain, Plain) and leaves[0].label == name
    return leaves[0].value if is_single else [leaf.value for leaf in leaves]


def _describe(dump: Dump, leaf: Leaf) -> Tensor:
    try:
        array = dump.load(leaf)
    except ValueError as error:
        raise MsprobeError(f"{leaf.data_name} cannot be post-processed: {error}. Check the matrix's shape.") from None
    old, summary = leaf.tensor, summarise(array)
    new = Tensor(old.type, old.dtype, array.shape, *summary.overall(array.size), fingerprint=summary.fingerprint)
    return msgspec.structs.replace(new, requires_grad=old.requires_grad, origin=old.origin, data_name=old.data_name)
