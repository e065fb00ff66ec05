"""Describe a model's inputs and weights for a pack, and compare those of two packs."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

import msgspec
import numpy as np
import xxhash

from msprobe_core.account import Doubt
from msprobe_core.checkpoint.names import pair_by_name
from msprobe_core.config_check.pack import Pack
from msprobe_core.config_check.values import conceal_setting, meaning
from msprobe_core.config_check.verdict import SettingsVerdict, SheetRow, spelt
from msprobe_core.io.free_text import digest
from msprobe_core.numerics.dtypes import Array, canonical_dtype
from msprobe_core.numerics.fingerprint import distance, unpack
from msprobe_core.numerics.summary import Summary, summarise
from msprobe_core.record.backend import Tensors

STATISTICS = ("max", "min", "mean", "norm")
_TOLERANCE = 1e-5  # devices sum in different orders
_FLOAT32_TOLERANCE = 1e-3  # mindstudio-probe sums in float32
_FEW_INTEGERS = 256  # token ids that sixteen projections might give away


class PackedValue(msgspec.Struct, omit_defaults=True):
    """What is kept of a value beside its four statistics, which do not see the order of the elements."""

    dtype: str = ""
    shape: list[int] = []
    fingerprint: str = ""
    """In hexadecimal; for a few integers, its digest."""
    integers: str = ""
    """The digest of the elements, if they are integers or booleans."""
    is_buffer: bool = False
    plain: Any = None
    """A value that is not a tensor."""


def describe(tensors: Tensors, value: Any, tag: str, details: dict[str, PackedValue]) -> Any:
    """The statistics, nested as `value` is. The rest goes into `details`."""
    if is_dataclass(value) and not isinstance(value, Mapping | type):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    is_tensor = isinstance(value, tensors.type)
    if isinstance(value, list | tuple) and value and all(type(item) is int for item in value):
        details[tag] = PackedValue(plain=digest(str(list(value))))  # they may be token ids
    elif not is_tensor and isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {str(key): describe(tensors, item, f"{tag}.{key}".lstrip("."), details) for key, item in items}
    elif is_tensor or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        return _describe_tensor(tensors, value, tag, details)
    elif isinstance(value, bool | int | float | str | Enum | np.generic):
        details[tag] = PackedValue(plain=conceal_setting(value))
    return ""


def _describe_tensor(tensors: Tensors, value: Any, tag: str, details: dict[str, PackedValue]) -> Any:
    is_array = isinstance(value, np.ndarray)
    entry = {"dtype": value.dtype.name, "shape": value.shape} if is_array else tensors.describe(value)
    detail = details[tag] = PackedValue(entry["dtype"], list(entry["shape"]))
    size = math.prod(detail.shape)
    summary = (summarise(value) if is_array else tensors.summarise(value)) if size else None
    if summary is None:
        return ""
    summary = summary if isinstance(summary, Summary) else tensors.fetch([summary])[0]
    detail.fingerprint = summary.fingerprint.hex()
    if re.search("int|bool", detail.dtype.lower()):
        array = value if is_array else tensors.to_numpy(value)
        detail.integers = "" if array is None else _digest_of(array)
        if size <= _FEW_INTEGERS:
            detail.fingerprint = _concealed(detail.fingerprint)
    return dict(zip(STATISTICS, map(float, summary.overall(size))))


def _digest_of(integers: Array) -> str:
    """The same for equal numbers in any dtype."""
    hashed, flat = xxhash.xxh3_128(), integers.reshape(-1)
    for start in range(0, flat.size, 1 << 20):
        hashed.update(flat[start : start + (1 << 20)].astype("<i8").tobytes())
    return digest(hashed.hexdigest())


def _is_whole(fingerprint: str) -> bool:
    return re.fullmatch("[0-9a-f]{128}", fingerprint) is not None


def _concealed(fingerprint: str) -> str:
    """Rounded first, since devices sum in different orders."""
    if not _is_whole(fingerprint):
        return fingerprint
    return digest(str([round(share, 3) + 0.0 for share in unpack(bytes.fromhex(fingerprint), 1)]))


def compare_tensors(kind: str, bench: Pack, cmp: Pack, verdict: SettingsVerdict) -> Iterator[SheetRow]:
    """Only the first step that differs gets lines: the later ones follow from it."""
    _account_for_places(kind, bench, cmp, verdict)
    first_step = None
    for (step, rank), member in sorted((_place(name), name) for name in bench.names(kind) & cmp.names(kind)):
        rows = list(_compare_member(member, bench, cmp))
        differing = [(cells[0], reason) for cells, reason in rows if reason]
        if differing and first_step is None:
            first_step = step
        more = f", and {len(differing) - 1} more differ" if len(differing) > 1 else ""
        for cells, reason in rows:
            is_listed = step == first_step and (cells[0], reason) in differing[:1]
            line = f"at step {step} of rank {rank}, {cells[0]} {reason}{more}" if is_listed else ""
            yield SheetRow([step, rank, *cells], "error" if reason else "pass", line)


def _place(member: str) -> tuple[int, int]:
    step, rank = map(int, re.findall(r"\d+", member))
    return step, rank


def _account_for_places(kind: str, bench: Pack, cmp: Pack, verdict: SettingsVerdict) -> None:
    ours, theirs = (set(map(_place, pack.names(kind))) for pack in (bench, cmp))
    shared_ranks = {rank for _, rank in ours & theirs}
    for rank in sorted({rank for _, rank in ours | theirs} - shared_ranks):
        message = f"{kind}: only one pack holds rank {rank}"
        verdict.doubts.append(Doubt("missing_ranks", message, "let every rank of both runs write", rank=rank))
    if kind == "dataset" and (later := {step for step, rank in ours ^ theirs if rank in shared_ranks}):
        verdict.notes.append(f"Not compared, since one run stopped sooner: {len(later)} steps from step {min(later)}.")


def _compare_member(member: str, bench: Pack, cmp: Pack) -> Iterator[tuple[list[Any], str]]:
    """The cells of each value, and how it differs."""
    statistics = [dict(_statistics(pack.read(member), "")) for pack in (bench, cmp)]
    details = [pack.read(f"fingerprints/{member}", dict[str, PackedValue]) for pack in (bench, cmp)]
    # Older packs have no buffers and no plain values. They are those without `as_written`.
    are_whole = bool(bench.names("as_written") and cmp.names("as_written"))
    ours, theirs = (
        [*numbers, *(tag for tag in more if tag not in numbers)] for numbers, more in zip(statistics, details)
    )
    pairs = pair_by_name(dict.fromkeys(ours), dict.fromkeys(theirs))
    for number, (side, tags, paired) in enumerate((("bench", ours, set(pairs)), ("cmp", theirs, set(pairs.values())))):
        for tag in tags:
            detail = details[number].get(tag, PackedValue())
            is_later_kind = detail.is_buffer or tag not in statistics[number]
            # MindSpore's norms do not count their batches.
            is_excused = (is_later_kind and not are_whole) or tag.endswith("num_batches_tracked")
            if tag not in paired:
                yield [tag, f"only {side} have", *[None] * 4], "" if is_excused else f"is only in {side}"
    for tag, other in pairs.items():
        first, second = statistics[0].get(tag, []), statistics[1].get(other, [])
        reason = _inequality(first, second, details[0].get(tag), details[1].get(other))
        shares = [abs(a - b) / abs(a) if a else float("inf") if b else 0 for a, b in zip(first, second)]
        yield [tag, not reason, *shares, *[None] * (4 - len(shares))], reason


def _statistics(node: Any, tag: str) -> Iterator[tuple[str, list[float]]]:
    if isinstance(node, dict) and all(isinstance(node.get(key), int | float) for key in STATISTICS):
        yield tag, [node[key] for key in STATISTICS]
    elif isinstance(node, dict):
        for key, item in node.items():
            yield from _statistics(item, f"{tag}.{key}".lstrip("."))


def _inequality(ours: list[float], theirs: list[float], first: PackedValue | None, second: PackedValue | None) -> str:
    if first and second:
        if meaning(first.plain) != meaning(second.plain):
            shown = ["a tensor" if side.dtype else spelt(side.plain) for side in (first, second)]
            return f"is {shown[0]} in bench and {shown[1]} in cmp"
        if first.shape != second.shape:
            return f"has the shape {first.shape} in bench and {second.shape} in cmp"
        if "float" in (first.dtype + second.dtype).lower():
            dtypes = canonical_dtype(first.dtype), canonical_dtype(second.dtype)
            if dtypes[0] != dtypes[1]:
                return f"is {dtypes[0]} in bench and {dtypes[1]} in cmp"
    if not (ours and theirs):
        return f"has values only in {'bench' if ours else 'cmp'}" if ours or theirs else ""
    tolerance = _TOLERANCE if bool(first) == bool(second) else _FLOAT32_TOLERANCE
    scales = [max(map(abs, ours[:2]))] * 3 + [ours[3]]
    if any(str(a) != str(b) and not abs(a - b) <= tolerance * scale for a, b, scale in zip(ours, theirs, scales)):
        return f"has other values (norm {ours[3]:.6g} in bench and {theirs[3]:.6g} in cmp)"
    if first and second and _elements_differ(first, second):
        return "has the same statistics, but its elements differ or are in another order"
    return ""


def _elements_differ(first: PackedValue, second: PackedValue) -> bool:
    if first.integers and second.integers:
        return first.integers != second.integers
    if _is_whole(first.fingerprint) and _is_whole(second.fingerprint):
        return distance(bytes.fromhex(first.fingerprint), 1, bytes.fromhex(second.fingerprint), 1) > _TOLERANCE
    return _concealed(first.fingerprint) != _concealed(second.fingerprint)
