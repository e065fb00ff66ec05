"""Integer weights that are stored beside their scales and zero points, perhaps several to a word.

A file does not say how its codes are packed. That is inferred once, from the weights of the other checkpoint, and all
layers are then held to it.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from msprobe_core.checkpoint.contents import Checkpoint
from msprobe_core.checkpoint.quantised import block_length
from msprobe_core.checkpoint.weights import Computed, StoredWeight
from msprobe_core.numerics.dtypes import Array, is_float
from msprobe_core.numerics.grouping import grouped
from msprobe_core.quantisation.grids import rms_of

_ZEROS = re.compile(r"zero|offset|(^|[._])zp($|[._])")
_VOTERS = 3  # layers that decide on a packing, so that a fault in one does not
_ORDERS = ("lowest bits first", "highest bits first", "even codes first", "one half in the lowest bits")


class _Parts(NamedTuple):
    """The entries that stand for one weight."""

    codes: StoredWeight
    scales: StoredWeight
    zeros: StoredWeight | None
    groups: StoredWeight | None
    """The group of each input channel."""
    table: StoredWeight | None
    shape: tuple[int, ...]

    @property
    def bits(self) -> int:
        return 8 * self.codes.size * self.codes.dtype.itemsize // int(np.prod(self.shape))


class _Packing(NamedTuple):
    order: str
    axis: int
    is_transposed: bool
    is_signed: bool
    turns_scales: bool
    zero_shift: int
    """GPTQ stores its packed zero points less 1."""


@dataclass(frozen=True)
class Unpacked(Computed):
    parts: _Parts
    packing: _Packing
    decode: Callable[[_Parts, _Packing], Array]

    def rows(self, start: int, count: int) -> Array:
        return self.decode(self.parts, self.packing)[start : start + count]

    def __str__(self) -> str:
        is_packed = self.parts.bits < 8 * self.parts.codes.dtype.itemsize
        return f"packed with the {self.packing.order}" if is_packed else ""


def unpack_codes(side: Checkpoint, other: Checkpoint) -> None:
    """Give `side` the floats of each weight that it holds as codes, and the other checkpoint does not."""
    lone = grouped(side.weights.keys() - other.weights.keys(), lambda name: re.sub(r"(\.weight)?\.[^.]*$", "", name))
    found: dict[str, _Parts] = {}
    for name, weight in other.weights.items():
        module, _, last = name.rpartition(".")
        entries = {own: side.weights[own] for own in (*sorted(lone.get(module, ())), name) if own in side.weights}
        if last == "weight" and len(weight.shape) > 1 and (parts := _parts_of(entries, weight)):
            found[name] = parts
    decode = lru_cache(maxsize=1)(_decode)
    for names in grouped(found, lambda name: (found[name].codes.dtype, found[name].bits)).values():
        voters = sorted(names, key=lambda name: other.weights[name].size)[:_VOTERS]
        packing = _infer_packing([(found[name], other.weights[name].array()) for name in voters])
        for name in names:
            if packing is not None and _fits(found[name], packing):
                for own in lone.get(name.rpartition(".")[0], ()):
                    if not own.endswith(".bias"):
                        side.leave_out(own, "a part of a quantised layer, whose weight was unpacked")
                source = Unpacked(4 * int(np.prod(found[name].shape[1:])), found[name], packing, decode)
                side.weights[name] = StoredWeight.stored(source, 0, np.dtype(np.float32), found[name].shape)


def _parts_of(entries: dict[str, StoredWeight], weight: StoredWeight) -> _Parts | None:
    entries = {name: own for name, own in entries.items() if not name.endswith(".bias")}
    integers = [own for own in entries.values() if own.dtype.kind in "iu" and own.dtype.itemsize <= 4]
    codes = max(integers, key=lambda own: own.size * own.dtype.itemsize, default=None)
    if codes is None or not is_float(weight.dtype.name) or not weight.size:
        return None
    bits = 8 * codes.size * codes.dtype.itemsize / weight.size
    # Those of activations are named for them.
    rest = {
        name: own
        for name, own in entries.items()
        if not re.search(r"in(put)?_|out(put)?_|act", name.rpartition(".")[2])
    }
    zeros = next((own for name, own in rest.items() if _ZEROS.search(name.rpartition(".")[2])), None)
    floats = {name: own for name, own in rest.items() if is_float(own.dtype.name) and own is not zeros}
    table = next((own for name, own in floats.items() if own.shape == (2**bits,) and "scale" not in name), None)
    scales = max((own for own in floats.values() if own is not table), key=lambda own: own.size, default=None)
    groups = next((own for name, own in rest.items() if "idx" in name and own.dtype.kind in "iu"), None)
    if bits not in (2, 4, 8) or scales is None:
        return None
    return _Parts(codes, scales, zeros, groups, table, weight.shape)


def _packings(parts: _Parts) -> Iterator[_Packing]:
    """The commonest first, which win a tie."""
    orders = _ORDERS if parts.bits < 8 * parts.codes.dtype.itemsize else _ORDERS[:1]
    signs = (parts.codes.dtype == np.int8, parts.codes.dtype != np.int8)
    has_packed_zeros = parts.zeros is not None and parts.zeros.dtype == parts.codes.dtype == np.int32
    choices = orders, (1, 0), (False, True), signs, (False, True), (0, 1) if has_packed_zeros else (0,)
    return (_Packing(*choice) for choice in product(*choices))


def _infer_packing(voters: list[tuple[_Parts, Array]]) -> _Packing | None:
    errors: dict[_Packing, float] = {}
    for packing in _packings(voters[0][0]):
        with suppress(ValueError, IndexError):  # the shapes do not fit
            each = [rms_of(_decode(parts, packing) - exact) / (rms_of(exact) or 1.0) for parts, exact in voters]
            errors[packing] = sum(min(error, 10.0) ** 0.5 for error in each)
    return min(errors, key=errors.__getitem__, default=None)


def _fits(parts: _Parts, packing: _Packing) -> bool:
    with suppress(ValueError, IndexError):
        return bool(_decode(parts, packing).size)
    return False


def _decode(parts: _Parts, packing: _Packing) -> Array:
    """Raises ValueError or IndexError if the shapes do not fit the packing."""
    shape = parts.shape[0], int(np.prod(parts.shape[1:]))
    shape = shape[::-1] if packing.is_transposed else shape
    codes = _unpack(parts.codes.array(), parts.bits, packing, packing.axis)
    if min(codes.shape) > 1 and parts.scales.shape[0] != len(codes) and codes.shape != shape:
        raise ValueError("the codes have another shape")
    codes = codes.reshape(shape)
    scales = parts.scales.array().astype(np.float32)
    zeros: Array | float = 0.0 if packing.is_signed else 2.0 ** (parts.bits - 1)
    if parts.zeros is not None:
        zeros = parts.zeros.array()
        if zeros.size < scales.size and zeros.dtype.kind in "iu" and zeros.size > 1:
            zeros = _unpack(zeros, parts.bits, packing, int(len(zeros) == len(scales))) + packing.zero_shift
        zeros = _expand(zeros.astype(np.float32), shape, parts, packing)
    values = codes - zeros if parts.table is None else parts.table.array().astype(np.float32)[codes]
    weight = (values * _expand(scales, shape, parts, packing)).astype(np.float32)
    return np.ascontiguousarray(weight.T if packing.is_transposed else weight).reshape(parts.shape)


def _unpack(words: Array, bits: int, packing: _Packing, axis: int) -> Array:
    words = words.reshape(1, -1) if words.size == max(words.shape) else words.reshape(len(words), -1)
    count = 8 * words.itemsize // bits
    places = {"highest bits first": np.arange(count)[::-1], "even codes first": np.r_[0:count:2, 1:count:2].argsort()}
    unsigned = words.view(f"u{words.itemsize}")
    planes = [
        (unsigned >> int(bits * at) & 2**bits - 1).astype(np.int16) for at in places.get(packing.order, range(count))
    ]
    codes = np.stack(planes, axis if packing.order == _ORDERS[3] else axis + 1)
    codes = codes.reshape(len(words), -1) if axis else codes.reshape(-1, words.shape[1])
    return np.where(codes >= 2 ** (bits - 1), codes - 2**bits, codes) if packing.is_signed else codes


def _expand(values: Array, shape: tuple[int, ...], parts: _Parts, packing: _Packing) -> Array:
    """One for each group, to one for each element. Those in a single row or column run along the matrix's rows."""
    if values.size == max(values.shape):
        lines = shape[packing.turns_scales]
        values = values.reshape(lines, -1) if not values.size % lines else values.reshape(-1, 1)
        if values.size > 1 and len(values) != lines:  # the groups of the flattened matrix
            return np.repeat(values.ravel(), shape[0] * shape[1] // values.size).reshape(shape)
    values = values.reshape(len(values), -1)
    values = values.T if packing.turns_scales else values
    for axis, length in enumerate(shape):
        if 1 < values.shape[axis] != length:
            size = block_length(length, values.shape[axis])
            has_places = parts.groups is not None and parts.groups.size == length
            places = parts.groups.array().ravel() if parts.groups and has_places else np.arange(length) // (size or 1)
            values = values.take(places, axis)
    return values
