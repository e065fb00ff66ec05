"""A recorded step in memory: calls, and the tensors and plain values that they took and gave."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from operator import attrgetter
from pathlib import Path
from sys import intern
from typing import Any, ClassVar

import numpy as np
from msgspec import Struct, structs

from msprobe_core.dump.entries import Entry
from msprobe_core.dump.names import Kind, parse_name
from msprobe_core.dump.schema import (
    EMPTY_RECORD,
    SECTIONS,
    Content,
    FullTensor,
    Header,
    MaskedStatistics,
    Node,
    NonfiniteCounts,
    ParameterGroup,
    Plain,
    Record,
    Statistics,
    Tensor,
    as_json,
    map_values,
    walk,
)
from msprobe_core.dump.tensors.blocks import BlockReader
from msprobe_core.dump.tensors.store import read_tensor
from msprobe_core.numerics.dtypes import Array, canonical_dtype, is_float, numpy_dtype
from msprobe_core.numerics.numbering import NUMBER, numbers_of, tally_of
from msprobe_core.numerics.row_format import STORED_ROW, leading_shape, stored_length
from msprobe_core.numerics.row_sketch import RowSketch, stored_sketch

__all__ = [
    "EMPTY_RECORD", "SECTIONS", "Call", "Dump", "FullTensor", "Header", "Leaf", "MaskedStatistics", "Node",
    "NonfiniteCounts", "ParameterGroup", "Plain", "Record", "Statistics", "Tensor", "as_json", "map_values",
    "nonfinite_counts", "walk",
]  # fmt: skip

_sections = attrgetter(*SECTIONS)
NO_TENSOR = Tensor("", "", ())
HOLE = "\1"
"""In a call's `form`, the type of a tensor and the start of a name that were taken out."""
_HELD_AT_LEVEL = {"L0": ("modules",), "L1": ("inner_ops", "outer_ops")}
_HELD_OTHERWISE = ("modules", "inner_ops", "outer_ops")


@lru_cache(maxsize=4096)
def _path(parent: str, key: str | int) -> str:
    return intern(f"{parent}.{key}" if parent else str(key))


@lru_cache(maxsize=4096)
def _label(section: str, path: str, arg_names: tuple[str, ...]) -> str:
    key = path.partition(".")[2]
    if section != "input":
        return key if key and section != "output" else path
    position, dot, rest = key.partition(".")
    if position.isdigit() and int(position) < len(arg_names):
        return arg_names[int(position)] + dot + rest
    return path


@cache
def _is_float(spelling: str) -> bool:
    return is_float(canonical_dtype(spelling))


def _alias(path: str) -> Any:
    return property(attrgetter(path))


class Leaf(Struct, frozen=True, eq=False):
    """One tensor or plain value of a record."""

    call: "Call"
    section: str
    """`input`, `kwargs`, `parameters`, `buffers`, `output`, or another of `SECTIONS`."""
    path: str
    """Its place in the record, such as `input.0` or `parameters.weight`."""
    tensor: Tensor = NO_TENSOR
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
        return _label(self.section, self.path, self.call.form.arg_names)

    @property
    def value(self) -> Any:
        return self.plain and self.plain.value

    @property
    def dtype(self) -> str:
        return canonical_dtype(self.tensor.dtype)

    @property
    def is_float(self) -> bool:
        return _is_float(self.tensor.dtype)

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
    def mean(self) -> float:
        """That of the finite elements; 0 if unknown."""
        return (self.tensor.finite or self.tensor).mean or 0.0

    @property
    def peak(self) -> float:
        """The largest magnitude among the finite elements; 0 if unknown."""
        finite = self.tensor.finite or self.tensor
        high, low = abs(finite.max or 0.0), abs(finite.min or 0.0)
        return low if low > high else high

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


class Call(Struct, eq=False):
    """One record and its links: a forward or backward call, a module's parameter gradients, or a saved variable."""

    name: str
    form: Record
    """Its record, in which a `HOLE` may stand for each tensor and name. The calls of one call site then share it."""
    is_frame: bool
    """Whether it stands outside the dump's `data`: the root, an optimizer step, or a module that was left out."""
    kind: Kind
    prefix: str
    op: str
    number: int
    is_backward: bool
    module: str
    """The dotted path of the module, or of the innermost module around the call."""
    link: str | None
    """The name that the record gives for `parent`, or in a backward record for `forward`."""
    position: int | None = None
    """Of a frame, the number of `data` records before it."""
    has_nulls: bool = False
    leaves: tuple[Leaf, ...] = ()
    """Every tensor and plain value: inputs, parameters, buffers, then outputs."""
    index: int = 0
    """Its position among the step's calls, which are ordered by their ends."""
    parent: "Call | None" = None
    children: "Sequence[Call]" = ()
    forward: "Call | None" = None
    """For gradients, the forward call that they belong to."""
    backward: "tuple[Call, ...]" = ()
    """For a forward call, its backward records: one for each pass through it."""
    stack: Sequence[str] = ()
    """The Python frames of the call, innermost first."""

    settings: ClassVar[dict[str, Any]] = _alias("form.settings")
    defaults: ClassVar[dict[str, Any]] = _alias("form.defaults")
    arg_names: ClassVar[tuple[str, ...]] = _alias("form.arg_names")
    region: ClassVar[str | None] = _alias("form.region")
    is_recompute: ClassVar[bool] = _alias("form.is_recompute")
    in_backward: ClassVar[bool] = _alias("form.in_backward")
    is_evaluation: ClassVar[bool] = _alias("form.is_evaluation")
    raised: ClassVar[bool] = _alias("form.raised")
    groups: ClassVar[tuple[ParameterGroup, ...]] = _alias("form.groups")
    margins: ClassVar[tuple[float, ...] | None] = _alias("form.margins")
    group_ranks: ClassVar[tuple[int, ...] | None] = _alias("form.group_ranks")
    peer: ClassVar[int | None] = _alias("form.peer")
    gradient_of: ClassVar[dict[str, list[str | None]] | None] = _alias("form.gradient_of")

    @classmethod
    def of(cls, name: str, record: Record = EMPTY_RECORD, is_frame: bool = False) -> "Call":
        parsed = parse_name(name)
        module = parsed.path if record.module is None else record.module
        link = record.forward if parsed.backward else record.parent or None
        call = cls(
            name, record, is_frame, parsed.kind, parsed.prefix, parsed.op, parsed.number, parsed.backward, module, link
        )
        call.position = record.position
        leaves: list[Leaf] = []
        for section, path, node in call.parts():
            call._add_leaves(leaves, section, intern(path), node)
        call.leaves = tuple(leaves)
        return call

    def _add_leaves(self, leaves: list[Leaf], section: str, path: str, node: Node) -> None:
        """In the order of `walk`, whose lists would slow the reader."""
        if isinstance(node, Tensor):
            leaves.append(Leaf(self, section, path, node))
        elif isinstance(node, Plain):
            leaves.append(Leaf(self, section, path, NO_TENSOR, node, False))
        elif node is None:
            self.has_nulls = True
        else:
            for key, item in enumerate(node) if isinstance(node, tuple) else node.items():
                self._add_leaves(leaves, section, _path(path, key), item)

    def __repr__(self) -> str:
        return f"Call({self.name})"

    def parts(self) -> list[tuple[str, str, Node]]:
        """The section, path and content of each part of the form that holds values."""
        record = self.form
        if self.kind == "debug":
            return [("output", "", record.value)]
        if isinstance(record.value, dict):
            lists = [(name, items) for name, items in record.value.items() if isinstance(items, tuple)]
            return [("output", name, items[0] if len(items) == 1 else items) for name, items in lists]
        return [(section, section, node) for section, node in zip(SECTIONS.values(), _sections(record)) if node]

    @property
    def record(self) -> Record:
        """What the dump says of it: the form, with its holes filled."""
        form, tensors = self.form, (leaf.tensor for leaf in self.leaves if leaf.is_tensor)

        def filled(_: str, item: Tensor | Plain) -> Tensor | Plain:
            return next(tensors, item) if isinstance(item, Tensor) and item.type == HOLE else item

        values = {key: map_values(node, filled) for key in (*SECTIONS, "value") if (node := getattr(form, key))}
        names = {"module": self.module, "parent": self.link, "forward": self.link}
        taken = {key: name for key, name in names.items() if (getattr(form, key) or "").startswith(HOLE)}
        return structs.replace(form, position=self.position, **values, **taken)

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
        return (self.forward or self).form.source or ""

    @property
    def body(self) -> Entry:
        """A copy of its JSON, for plugins."""
        record = self.record
        body, value = as_json(record), as_json(record.value)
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
    accumulated: list[Call] = field(default_factory=list, kw_only=True)
    """What each module's parameters hold after their last gradient, where that was added to an earlier one."""

    framework: ClassVar[str] = _alias("header.framework")
    level: ClassVar[str] = _alias("header.level")
    environment: ClassVar[dict[str, Any]] = _alias("header.environment")

    def holds(self, content: Content) -> bool:
        stated = self.header.holds
        return content in (_HELD_AT_LEVEL.get(self.level, _HELD_OTHERWISE) if stated is None else stated)

    def is_extra(self, call: Call) -> bool:
        """Whether it is a frame of a kind that the level leaves out. Only the diagnosis reads its values."""
        if not call.is_frame:
            return False
        return call.kind in ("module", "parameters_grad") if self.level == "L1" else call.kind == "api"

    @cached_property
    def listed(self) -> list[Call]:
        """The calls that tables show."""
        return [call for call in self.calls if not self.is_extra(call)]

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

    def numbers(self, leaf: Leaf) -> Array | None:
        """Of integers, each one's number in the order of first appearance. None if the dump does not tell."""
        if (offset := leaf.tensor.numbers) is not None and (
            block := self._blocks.read(offset, leaf.size * NUMBER.itemsize)
        ):
            return np.frombuffer(block, NUMBER).reshape(leaf.tensor.shape)
        values = self.values(leaf)
        return None if values is None else numbers_of(values)

    def tally(self, leaf: Leaf) -> bytes | None:
        """Of integers: the stored one, or one made of their `values`."""
        if leaf.tensor.tally is not None:
            return leaf.tensor.tally
        values = None if leaf.is_float else self.values(leaf)
        return None if values is None else tally_of(values)

    def folded_sketch(self, leaf: Leaf) -> RowSketch | None:
        """Of a vocabulary's table, for which the dump has the sketch of all its rows as one."""
        offset = leaf.tensor.folded
        block = None if offset is None else self._blocks.read(offset, STORED_ROW.itemsize)
        if not block:
            return None
        return RowSketch.from_stored(block, (leaf.size,)).in_first_row(leading_shape(leaf.tensor.shape))

    def has_sketch(self, leaf: Leaf) -> bool:
        """Whether the record names a row sketch, or values to make one of."""
        tensor = leaf.tensor
        is_stored = tensor.sketch is not None or tensor.values is not None or tensor.row_sizes is not None
        return is_stored or bool(tensor.data_name)

    def sketch(self, leaf: Leaf) -> RowSketch | None:
        """The tensor's row sketch: the stored one, or one made of its `values`. None if the dump has neither."""
        stored = self._stored_sketch(leaf, stored_length(leaf.tensor.shape))
        return None if stored is None else RowSketch.from_stored(stored, leaf.tensor.shape)

    def stacked_sketch(self, leaves: Sequence[Leaf]) -> RowSketch | None:
        """Of tensors of one shape, which its first axis numbers. None unless all have a sketch."""
        shape = leaves[0].tensor.shape
        length = stored_length(shape)
        blocks = [block for leaf in leaves if (block := self._stored_sketch(leaf, length)) is not None]
        return RowSketch.from_stored(b"".join(blocks), shape, (len(leaves),)) if len(blocks) == len(leaves) else None

    def _stored_sketch(self, leaf: Leaf, length: int) -> bytes | None:
        offset = leaf.tensor.row_sizes if leaf.tensor.sketch is None else leaf.tensor.sketch
        if offset is not None and (block := self._blocks.read(offset, length)):
            return block
        if (values := self.values(leaf)) is not None:
            with suppress(ValueError):
                return stored_sketch(values)
        return None

    def with_sketch(self, leaf: Leaf) -> Leaf:
        """An op's output has no sketch, but the same tensor has one where a module later takes or returns it.

        An extra frame saves no file, and likewise takes that of the same tensor in a record.
        """
        if leaf.call.is_frame and not leaf.data_name and (data_name := self._files.get(leaf.tensor.origin)):
            leaf = structs.replace(leaf, tensor=structs.replace(leaf.tensor, data_name=data_name))
        twin = self._sketched.get(leaf.tensor.origin) if leaf.tensor.sketch is None else None
        if twin is None or twin.tensor.shape != leaf.tensor.shape:
            return leaf
        if leaf.data_name and not twin.data_name:
            return structs.replace(twin, tensor=structs.replace(twin.tensor, data_name=leaf.data_name))
        return twin

    @cached_property
    def _files(self) -> dict[str, str]:
        """By origin."""
        calls = self.calls if self.header.task == "tensor" else ()
        return {leaf.origin: leaf.data_name for call in calls for leaf in call.leaves if leaf.data_name and leaf.origin}

    @cached_property
    def _sketched(self) -> dict[str, Leaf]:
        modules = (call for call in self.calls if call.kind == "module" and not call.is_backward)
        return {leaf.tensor.origin: leaf for call in modules for leaf in call.leaves if leaf.tensor.sketch is not None}

    @cached_property
    def _blocks(self) -> BlockReader:
        return BlockReader(self.folder)
