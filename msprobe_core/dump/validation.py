"""Read a dump that may be damaged or hostile: what passes here has the types and sizes that its readers rely on."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Call, Dump, Leaf
from msprobe_core.dump.writer import JOURNAL
from msprobe_core.errors import MsprobeError

LARGEST_FILE = 2 << 30  # bytes of JSON: over a million records in one step of one rank
DEEPEST = 100  # values within values, and calls within calls
_MOST_ELEMENTS = 1 << 62
_BATCH = 100  # records checked together: they stay in the processor's cache from one check to the next

_Count = Annotated[int, msgspec.Meta(ge=0, le=_MOST_ELEMENTS)]
_Statistic = float | bool | None


class _Statistics(msgspec.Struct, kw_only=True, gc=False):
    Max: _Statistic = None
    Min: _Statistic = None
    Mean: _Statistic = None
    Norm: _Statistic = None


class _Tensor(_Statistics, kw_only=True, gc=False):
    dtype: str
    shape: Annotated[list[_Count], msgspec.Meta(max_length=64)]
    fingerprint: Annotated[bytes, msgspec.Meta(min_length=64, max_length=64)] | None = None
    finite: _Statistics | UnsetType = UNSET
    nonfinite: dict[Literal["nan", "posinf", "neginf"], _Count] | UnsetType = UNSET
    origin: str = ""
    data_name: str = ""
    md5: str | float | None = None


class _Record(msgspec.Struct, gc=False):
    module: str = ""
    source: str = ""
    arg_names: list[str] | UnsetType = UNSET
    settings: dict[str, Any] | UnsetType = UNSET
    defaults: dict[str, Any] | UnsetType = UNSET
    gradient_of: dict[str, list[str | None]] | UnsetType = UNSET
    group_ranks: list[int] | None = None


class _Header(msgspec.Struct):
    framework: str
    task: str | None = None
    level: str = ""
    environment: dict[str, Any] = {}


def read_checked(path: Path) -> Dump:
    """`read_dump`, with every fault of the files turned into a message."""
    try:
        for file in (path, *map(path.with_name, (JOURNAL, "stack.json", "construct.json"))):
            _check_file(file)
        dump = read_dump(path)
        _check(dump, path)
    except RecursionError:
        raise _damaged(path, f"it nests more than {DEEPEST} levels deep") from None
    except (LookupError, OverflowError, UnicodeError) as error:
        raise _damaged(path, f"{error!r:.200}") from None
    except OSError as error:
        raise MsprobeError(f"Cannot read {error.filename or path}: {error.strerror}. Check its rights.") from None
    return dump


def _damaged(path: Path, reason: str) -> MsprobeError:
    return MsprobeError(f"{path} is damaged: {reason}. Copy or record it again.")


def _check_file(file: Path) -> None:
    if file.is_file() and file.stat().st_size > LARGEST_FILE:
        raise MsprobeError(
            f"{file} is larger than {LARGEST_FILE >> 30} GiB, the limit for one step of one rank."
            " Record less of the step, with `scope` or `list`."
        )
    if file.exists() and not (file.is_file() or file.is_dir()):  # reading a pipe or a device may never end
        raise _damaged(file, "it is not a plain file")


def _expect(values: list[Any], kind: Any, name_of: Callable[[int], str], path: Path) -> Any:
    try:
        return msgspec.convert(values, list[kind])
    except msgspec.ValidationError as error:
        problem, _, place = str(error).rpartition(" - at `")
        index, _, key = place.partition("$[")[2].rstrip("`").partition("]")
        reason = f"{problem[:1].lower()}{problem[1:200]}"
        raise _damaged(path, f"in {name_of(int(index))[:200]}{key}: {reason}") from None


def _check(dump: Dump, path: Path) -> None:
    calls = dump.calls
    _expect([dump.header], _Header, lambda _: "header", path)
    stacks = list({id(call.stack): call.stack for call in calls}.values())
    _expect(stacks, list[str], lambda _: "stack.json", path)
    for start in range(0, len(calls), _BATCH):
        _check_records(calls[start : start + _BATCH], path)
    if _call_depth(calls) > DEEPEST:
        raise RecursionError


def _check_records(calls: list[Call], path: Path) -> None:
    # Parameter gradients are keyed by the user's names, which may be any of a record's own keys.
    records = [call for call in calls if call.kind != "parameters_grad"]
    _expect([call.body for call in records], _Record, lambda index: records[index].name, path)
    leaves = [leaf for call in calls for leaf in call.leaves]
    tensors = [leaf for leaf in leaves if leaf.is_tensor]
    checked = _expect([leaf.entry for leaf in tensors], _Tensor, lambda index: tensors[index].row, path)
    for leaf, tensor in zip(tensors, checked):
        if (tensor.Max is None) != (tensor.Min is None):
            raise _damaged(path, f"{leaf.row} has only one of Max and Min")
        if (tensor.Max is None or tensor.Mean is None or tensor.Norm is None) and tensor.fingerprint:
            raise _damaged(path, f"{leaf.row} has a fingerprint, but not all of its statistics")
        if math.prod(tensor.shape) > _MOST_ELEMENTS:
            raise _damaged(path, f"{leaf.row} has more elements than any tensor")
    for call in records:
        if "gradient_of" in call.body and not _gradients_fit(call):
            raise _damaged(path, f"the `gradient_of` of {call.name} does not fit its gradients")
    if _value_depth(leaves) > DEEPEST:
        raise RecursionError


def _gradients_fit(call: Call) -> bool:
    owners = call.body["gradient_of"]
    for leaf in call.leaves:
        place = leaf.path.partition(".")[2]
        if not place.isdecimal() or int(place) >= len(owners.get(leaf.section, ())):
            return False
    return True


def _call_depth(calls: list[Call]) -> int:
    depths: dict[Call | None, int] = {None: 0}
    for call in reversed(calls):
        depths[call] = depths.get(call.parent, 0) + 1
    return max(depths.values())


def _value_depth(leaves: list[Leaf]) -> int:
    """Each level adds two characters or more to a path, so only records with a long one are walked."""
    level: list[Any] = [leaf.call.body for leaf in leaves if len(leaf.path) > DEEPEST]
    depth = 0
    while level and depth <= DEEPEST:
        nodes = {id(node): node for node in level if isinstance(node, list | dict)}.values()
        level = [item for node in nodes for item in (node.values() if isinstance(node, dict) else node)]
        depth += 1
    return depth
