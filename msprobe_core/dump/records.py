"""A recorded step in memory: calls, and the tensors and plain values that they took and gave.

The structs mirror docs/dump-format.md. A field added to one is parsed and validated with no further code; a field of
`Record` that holds tensors also needs a line in `SECTIONS`. Equal parts of records are shared: never change them.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from sys import intern
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeAlias

import numpy as np
from msgspec import UNSET, Meta, Struct, UnsetType, structs, to_builtins

from msprobe_core.dump.entries import NO_STATISTICS, Entry
from msprobe_core.dump.names import Kind, parse_name
from msprobe_core.dump.tensors.blocks import BlockReader
from msprobe_core.dump.tensors.store import read_tensor
from msprobe_core.numerics.dtypes import Array, canonical_dtype, numpy_dtype
from msprobe_core.numerics.row_format import STORED_ROW, leading_shape
from msprobe_core.numerics.row_sketch import RowSketch

MOST_ELEMENTS = 1 << 62
SECTIONS = {
    "input_args": "input",
    "input_kwargs": "kwargs",
    "input": "input",
    "parameters": "parameters",
    "buffers": "buffers",
    "gradients": "gradients",
    "output": "output",
    "buffers_after": "buffers_after",
    "parameters_after": "parameters_after",
}
"""The fields of a record that hold values, in order, each with the `section` of its leaves."""

Count = Annotated[int, Meta(ge=0, le=MOST_ELEMENTS)]
Shape = Annotated[tuple[Count, ...], Meta(max_length=64)]
Statistic = float | int | bool | None
Fingerprint = Annotated[bytes, Meta(min_length=64, max_length=64)]


class Statistics(Struct, frozen=True, gc=False, rename=str.capitalize):
    max: Statistic = None
    min: Statistic = None
    mean: Statistic = None
    norm: Statistic = None


class NonfiniteCounts(Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    nan: Count = 0
    posinf: Count = 0
    neginf: Count = 0


_CAPITALISED = ("max", "min", "mean", "norm", "max_except_inf_nan", "min_except_inf_nan")


class MaskedStatistics(Struct, frozen=True, gc=False, rename={key: key.capitalize() for key in _CAPITALISED}):
    """As `numerics.masks.Masked`."""

    fills: Count
    where: Fingerprint
    max: float
    min: float
    mean: float
    norm: float
    fingerprint: Fingerprint


class Tensor(Struct, frozen=True, gc=False, omit_defaults=True, rename={key: key.capitalize() for key in _CAPITALISED}):
    """The four statistics are of all elements. `dtype` is in the framework's spelling."""

    type: str
    dtype: str
    shape: Shape
    max: Statistic = None
    min: Statistic = None
    mean: Statistic = None
    norm: Statistic = None
    requires_grad: bool | None = None
    origin: str = ""
    fingerprint: Fingerprint | None = None
    masked: MaskedStatistics | None = None
    sketch: Count | None = None
    values: Count | None = None
    """This and `sketch` are offsets, for `Dump.values` and `Dump.sketch`."""
    nonfinite: NonfiniteCounts | None = None
    finite: Statistics | None = None
    md5: str | float | None = None
    data_name: str = ""
    uninitialised: bool = False
    global_shape: Shape | None = None
    device_mesh: list[Any] | int | None = None
    placements: list[dict[str, Any]] | None = None
    # The peer's counterpart of `finite`.
    max_except_inf_nan: Statistic = None
    min_except_inf_nan: Statistic = None


class Plain(Struct, frozen=True, gc=False):
    """An argument or result that is not a tensor."""

    type: str
    value: Any = None
    details: dict[str, Any] = {}
    """Its other keys, such as the `group_ranks` of a process group."""


if TYPE_CHECKING:
    Node: TypeAlias = Tensor | Plain | tuple["Node", ...] | dict[str, "Node"] | None
else:
    Node = Any  # msgspec cannot tell these apart, so the parser does


class ParameterGroup(Struct, frozen=True, gc=False):
    """Parameters, by path, that an optimizer treats alike."""

    settings: dict[str, Any]
    parameters: tuple[str, ...]


class Record(Struct, frozen=True, gc=False, kw_only=True):
    """What a dump says of one call. A section is None if it was not recorded."""

    input_args: tuple[Node, ...] | None = None
    input_kwargs: dict[str, Node] | None = None
    input: Node = None
    parameters: Node = None
    buffers: Node = None
    output: Node = None
    buffers_after: Node = None
    gradients: Node = None
    parameters_after: Node = None
    value: Node = None
    """All that a saved variable holds, or a module's gradients by parameter."""
    module: str | None = None
    parent: str | UnsetType | None = UNSET
    """Unset in the peer's dumps, which have it in construct.json."""
    source: str | None = None
    settings: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    arg_names: tuple[str, ...] = ()
    region: str | None = None
    is_recompute: bool = False
    in_backward: bool = False
    raised: bool = False
    skipped: bool = False
    groups: tuple[ParameterGroup, ...] = ()
    margins: tuple[float, ...] | None = None
    group_ranks: tuple[int, ...] | None = None
    peer: int | None = None
    forward: str | None = None
    gradient_of: dict[str, list[str | None]] | None = None
    position: int | None = None
    kernel: str | None = None


class Header(Struct, frozen=True, kw_only=True):
    framework: str
    format: int | None = None
    """None in the peer's dumps."""
    task: str | None = None
    level: str = ""
    filtered: bool = False
    isolated: bool = False
    step: int | None = None
    rank: int | None = None
    steps: str = ""
    ranks: str = ""
    """The steps and the ranks that the user selected, such as `0, 2-5`; empty for all."""
    started: float | None = None
    loss_scale: float | None = None
    environment: dict[str, Any] = {}


EMPTY_RECORD = Record()
_sections = attrgetter(*SECTIONS)
_NO_TENSOR = Tensor("", "", ())


def walk(node: Node, path: str = "") -> list[tuple[str, Tensor | Plain | None]]:
    """Each tensor, plain value and null in a part of a record, with its path."""
    if not isinstance(node, (tuple, dict)):
        return [(path, node)]
    prefix = path and f"{path}."
    found: list[tuple[str, Tensor | Plain | None]] = []
    for key, item in enumerate(node) if isinstance(node, tuple) else node.items():
        if isinstance(item, (tuple, dict)):
            found += walk(item, f"{prefix}{key}")
        else:
            found.append((f"{prefix}{key}", item))
    return found


def map_values(node: Node, change: Callable[[str, Tensor | Plain], Any], path: str = "", sequence: type = tuple) -> Any:
    """A copy of a part of a record, with `change(path, item)` in place of each tensor and plain value."""
    if isinstance(node, tuple):
        return sequence(map_values(item, change, f"{path}.{key}", sequence) for key, item in enumerate(node))
    if isinstance(node, dict):
        return {key: map_values(item, change, f"{path}.{key}", sequence) for key, item in node.items()}
    return node and change(path, node)


def as_json(part: Record | Node) -> Any:
    """A record, or a part of one, as dump.json spells it."""
    if isinstance(part, Tensor):
        return {**NO_STATISTICS, **{key: _listed(value) for key, value in to_builtins(part).items()}}
    if isinstance(part, Plain):
        return {"type": part.type, **({} if part.value is None else {"value": part.value}), **part.details}
    if isinstance(part, Record):
        known = structs.asdict(structs.replace(part, value=None)).items()
        fields = ((key, value) for key, value in known if value != getattr(EMPTY_RECORD, key))
        return {key: as_json(value) if key in SECTIONS else _listed(to_builtins(value)) for key, value in fields}
    return map_values(part, lambda _, item: as_json(item), sequence=list)


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _alias(path: str) -> Any:
    return property(attrgetter(path))


class Leaf(Struct, frozen=True, eq=False):
    """One tensor or plain value of a record."""

    call: "Call"
    section: str
    """`input`, `kwargs`, `parameters`, `buffers`, `output`, or another of `SECTIONS`."""
    path: str
    """Its place in the record, such as `input.0` or `parameters.weight`."""
    tensor: Tensor = _NO_TENSOR
    """For a plain value, a tensor of which nothing is known."""
    plain: Plain | None = None
    is_tensor: bool = True

    origin: ClassVar[str] = _alias("tensor.origin")
    requires_grad: ClassVar[bool | None] = _alias("tensor.requires_grad")
    fingerprint: ClassVar[bytes | None] = _alias("tensor.fingerprint")
    md5: ClassVar[str | float | None] = _alias("tensor.md5")
    data_name: ClassVar[str] = _alias("tensor.data_name")
    uninitialised: ClassVar[bool] = _alias("tensor.uninitialised")

    def __repr__(self) -> str:
        return f"Leaf({self.row})"

    @property
    def row(self) -> str:
        return f"{self.call.name}.{self.path}" if self.path else self.call.name

    @property
    def label(self) -> str:
        """The name of its argument, parameter or buffer where that is known, else its path."""
        key = self.path.partition(".")[2]
        if self.section == "input":
            position, dot, rest = key.partition(".")
            names = self.call.arg_names
            return names[int(position)] + dot + rest if position.isdigit() and int(position) < len(names) else self.path
        return key if key and self.section != "output" else self.path

    @property
    def value(self) -> Any:
        return self.plain and self.plain.value

    @property
    def dtype(self) -> str:
        return canonical_dtype(self.tensor.dtype)

    @property
    def shape(self) -> list[int]:
        return list(self.tensor.shape)

    @property
    def size(self) -> int:
        return math.prod(self.tensor.shape)

    @property
    def statistics(self) -> tuple[float | None, ...]:
        """Max, Min, Mean and Norm: of the finite elements, where the dump has those."""
        finite = self.tensor.finite or self.tensor
        return finite.max, finite.min, finite.mean, finite.norm

    @property
    def norm(self) -> float:
        """The norm of the finite elements; 0 if unknown."""
        norm = abs((self.tensor.finite or self.tensor).norm or 0.0)
        return norm if norm < math.inf else 0.0

    @property
    def nonfinite(self) -> frozenset[str]:
        """Which of `nan`, `posinf` and `neginf` the tensor is known to hold."""
        tensor = self.tensor
        is_finite = tensor.nonfinite is None and math.isfinite((tensor.max or 0.0) - (tensor.min or 0.0))
        return frozenset(() if is_finite else nonfinite_counts(tensor))

    @property
    def entry(self) -> Entry:
        """A copy of its JSON, for plugins."""
        return as_json(self.plain or self.tensor)


def nonfinite_counts(tensor: Tensor) -> dict[str, int]:
    """The count of each of `nan`, `posinf` and `neginf` that occurs; 1 where only the extremes show it."""
    high, low = tensor.max, tensor.min
    counts = tensor.nonfinite or NonfiniteCounts(high != high, high == math.inf, low == -math.inf)
    return {kind: int(count) for kind, count in structs.asdict(counts).items() if count}


class Call:
    """One record and its links: a forward or backward call, a module's parameter gradients, or a saved variable."""

    __slots__ = (
        "backward", "children", "forward", "has_nulls", "index", "is_backward", "is_frame", "kind", "leaves", "module",
        "name", "number", "op", "parent", "prefix", "record", "stack",
    )  # fmt: skip

    kind: Kind
    settings: ClassVar[dict[str, Any]] = _alias("record.settings")
    defaults: ClassVar[dict[str, Any]] = _alias("record.defaults")
    arg_names: ClassVar[tuple[str, ...]] = _alias("record.arg_names")
    region: ClassVar[str | None] = _alias("record.region")
    is_recompute: ClassVar[bool] = _alias("record.is_recompute")
    in_backward: ClassVar[bool] = _alias("record.in_backward")
    raised: ClassVar[bool] = _alias("record.raised")
    groups: ClassVar[tuple[ParameterGroup, ...]] = _alias("record.groups")
    margins: ClassVar[tuple[float, ...] | None] = _alias("record.margins")
    group_ranks: ClassVar[tuple[int, ...] | None] = _alias("record.group_ranks")
    peer: ClassVar[int | None] = _alias("record.peer")
    gradient_of: ClassVar[dict[str, list[str | None]] | None] = _alias("record.gradient_of")

    def __init__(self, name: str, record: Record = EMPTY_RECORD, is_frame: bool = False) -> None:
        self.name = name
        self.record = record
        self.is_frame = is_frame
        """Whether it stands outside the peer's `data`: the root, an optimizer step, or a module that was left out."""
        self.kind, prefix, path, op, self.number, self.is_backward = parse_name(name)
        self.prefix, self.op = intern(prefix), intern(op)
        self.module = path if record.module is None else record.module
        """The dotted path of the module, or of the innermost module around the call."""
        self.index = 0
        """Its position among the step's calls, which are ordered by their ends."""
        self.parent: Call | None = None
        self.children: list[Call] = []
        self.forward: Call | None = None
        """For gradients, the forward call that they belong to."""
        self.backward: list[Call] = []
        """For a forward call, its backward records: one for each pass through it."""
        self.stack: list[str] = []
        """The Python frames of the call, innermost first."""
        self.leaves: list[Leaf] = []
        """Every tensor and plain value: inputs, parameters, buffers, then outputs."""
        self.has_nulls = False
        for section, root, node in self.parts():
            for path, item in walk(node, root):
                if item is None:
                    self.has_nulls = True
                elif isinstance(item, Tensor):
                    self.leaves.append(Leaf(self, section, intern(path), item))
                else:
                    self.leaves.append(Leaf(self, section, intern(path), _NO_TENSOR, item, False))

    def __repr__(self) -> str:
        return f"Call({self.name})"

    def parts(self) -> list[tuple[str, str, Node]]:
        """The section, path and content of each part of the record that holds values."""
        record = self.record
        if self.kind == "debug":
            return [("output", "", record.value)]
        if isinstance(record.value, dict):
            lists = [(name, one) for name, one in record.value.items() if isinstance(one, tuple)]
            return [("output", name, one[0] if len(one) == 1 else one) for name, one in lists]
        return [(section, section, node) for section, node in zip(SECTIONS.values(), _sections(record)) if node]

    @property
    def nulls(self) -> list[Leaf]:
        """A leaf for each None among its arguments and results. These are not in `leaves`."""
        found = ((section, *item) for section, root, node in self.parts() for item in walk(node, root))
        return [Leaf(self, section, path, is_tensor=False) for section, path, item in found if item is None]

    def tensors(self, *sections: str) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.is_tensor and leaf.section in sections]

    @property
    def source(self) -> str:
        """`file:line` of the user's code that made the call; empty if unknown."""
        return (self.forward or self).record.source or ""

    @property
    def body(self) -> Entry:
        """A copy of its JSON, for plugins."""
        body, value = as_json(self.record), as_json(self.record.value)
        return body | ({"value": value} if self.kind == "debug" else value or {})

    def ancestors(self) -> "list[Call]":
        """The calls around this one, innermost first."""
        return [] if self.parent is None else [self.parent, *self.parent.ancestors()]


@dataclass
class Dump:
    """One step of one rank."""

    folder: Path
    header: Header
    calls: list[Call]
    problems: list[str] = field(default_factory=list)
    """Why the dump is incomplete; empty if it is whole."""

    framework: ClassVar[str] = _alias("header.framework")
    level: ClassVar[str] = _alias("header.level")
    environment: ClassVar[dict[str, Any]] = _alias("header.environment")

    def load(self, leaf: Leaf) -> Array:
        """The saved tensor of a leaf that has a `data_name`. Raises OSError or ValueError with the reason."""
        return read_tensor(self.folder, leaf.data_name)

    def values(self, leaf: Leaf) -> Array | None:
        """The whole tensor, read-only: a small one that was kept, or a saved one. None if the dump lacks it."""
        tensor = leaf.tensor
        if tensor.values is not None:
            with suppress(TypeError, ValueError):  # a dtype that NumPy does not have
                dtype = numpy_dtype(leaf.dtype)
                if block := self._blocks.read(tensor.values, leaf.size * dtype.itemsize):
                    return np.frombuffer(block, dtype).reshape(tensor.shape)
        if tensor.data_name:
            with suppress(OSError, ValueError):
                return self.load(leaf).reshape(tensor.shape)
        return None

    def sketch(self, leaf: Leaf) -> RowSketch | None:
        """The tensor's row sketch: the stored one, or one made of its `values`. None if the dump has neither."""
        tensor = leaf.tensor
        if tensor.sketch is not None:
            length = math.prod(leading_shape(tensor.shape)) * STORED_ROW.itemsize
            if block := self._blocks.read(tensor.sketch, length):
                return RowSketch.from_stored(block, tensor.shape)
        if (values := self.values(leaf)) is not None:
            with suppress(ValueError):
                return RowSketch.of(values)
        return None

    @cached_property
    def _blocks(self) -> BlockReader:
        return BlockReader(self.folder)
