"""The unit of work: one API call with its backward passes, as plain data that can go to another process."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from msprobe_core.check.calls.serialisation import read_array
from msprobe_core.dump.parser import Parser
from msprobe_core.dump.records import Dump, Node, Plain, Record, Tensor, as_json, map_values, walk
from msprobe_core.dump.tensors.store import TENSOR_FOLDER, read_tensor
from msprobe_core.numerics.dtypes import Array, canonical_dtype, numpy_dtype

UNKNOWN_OP = "unknown op"
INNER_DROPOUT = "it has dropout inside, whose mask is not recorded: --replay checks it without dropout"


class Excuse(Enum):
    """The reasons to leave a call out that do not rule out an all-clear. Any other reason is a doubt."""

    BLACK_LISTED = "it is in `black_list`"
    NOT_WHITE_LISTED = "it is not in `white_list`"
    FILTERED = "it differs from an earlier call only in its values"
    COLLECTIVE = "it communicates with other ranks"
    ALLOCATION = "it computes nothing, and only takes memory"
    STRIDED_VIEW = "it depends on the layout in memory, which is not recorded"
    NO_TENSOR = "it returns no tensor"
    REPLAYED_WITHOUT_DROPOUT = "it was replayed and judged without its dropout, whose mask is not recorded"
    TIE = "it chose among equal values"


class Unjudgeable(Exception):
    """A call cannot be judged. The message is the reason."""


@dataclass
class RecordedCall:
    name: str
    """The record's name without its direction, such as `Torch.matmul.0`."""
    framework: str
    prefix: str
    op: str
    forward: Record
    backward: list[Record] = field(default_factory=list)
    stores: list[str] = field(default_factory=list)
    """Where its tensors lie: a dump's folder, or safetensors files."""
    environment: dict[str, Any] = field(default_factory=dict)
    seed: int = 1234
    """For inputs that are generated."""
    script_for: str = ""
    """`forward` or `backward`, to get a script for those results even if they pass."""

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "forward": as_json(self.forward), "backward": list(map(as_json, self.backward))}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> RecordedCall:
        bodies = fields["forward"], *fields["backward"]
        forward, *backward = (Parser().record(fields["name"], body) for body in bodies)
        return cls(**{**fields, "forward": forward, "backward": backward})

    @property
    def bare_op(self) -> str:
        """The op without what precedes a dot: mindstudio-probe writes a primitive as `attribute.Class`."""
        return self.op.rpartition(".")[2]

    @property
    def source(self) -> str:
        return self.forward.source or ""

    @property
    def has_inputs(self) -> bool:
        """Whether the values of its inputs were saved, and not just their statistics."""
        entries = tensor_entries((self.forward.input_args, self.forward.input_kwargs))
        return all(entry.data_name or entry.uninitialised for entry in entries)

    @property
    def has_results(self) -> bool:
        return self.has_inputs and all(entry.data_name for entry in tensor_entries(self.forward.output))

    def load(self, entry: Tensor) -> Array:
        """The saved values of one of its tensors. Zeros stand for memory that held none yet."""
        if entry.uninitialised:
            return np.zeros(entry.shape, numpy_dtype(dtype_of(entry)))
        if not (name := entry.data_name):
            raise Unjudgeable("one of its tensors was not saved")
        try:
            array = self._find(name)
            if array.shape != entry.shape:
                raise ValueError(f"its shape is {list(array.shape)}, and the record says {list(entry.shape)}")
            return array.astype(numpy_dtype(dtype_of(entry)), copy=False)  # .npy files hold bfloat16 as float32
        except (OSError, ValueError, TypeError) as error:
            raise Unjudgeable(f"a tensor cannot be read ({name}: {error})") from None

    def _find(self, name: str) -> Array:
        for store in map(Path, self.stores):
            if store.is_dir():
                return read_tensor(store, name)
            if (array := read_array(store, name)) is not None:
                return array
        raise ValueError("it is missing")

    def identity(self, by_values: bool = True) -> str:
        """Equal for calls that must get the same verdict; without `by_values`, for those of equal shapes and dtypes."""

        def essence(_: str, item: Tensor | Plain) -> Any:
            if isinstance(item, Plain):
                return item
            return item.dtype, item.shape, item.requires_grad, self._content(item) if by_values else None

        records = self.forward, *self.backward
        parts = tuple((record.input_args, record.input_kwargs, record.input, record.output) for record in records)
        owners = [record.gradient_of for record in self.backward]
        text = repr((self.prefix, self.op, map_values(parts, essence), self.forward.defaults, owners))
        return xxhash.xxh3_128_hexdigest(text.encode())

    def _content(self, entry: Tensor) -> Any:
        if not entry.data_name:
            return entry.min, entry.max, entry.mean, entry.norm
        try:  # a dump stores equal contents as links to one file
            return (Path(self.stores[0]) / TENSOR_FOLDER / entry.data_name).stat().st_ino or entry.data_name
        except (OSError, TypeError, ValueError):
            return entry.data_name


def cases_of(dump: Dump) -> list[RecordedCall]:
    return [
        RecordedCall(
            call.name.removesuffix(".forward"),
            dump.framework,
            call.prefix,
            call.op,
            call.record,
            [backward.record for backward in call.backward],
            [str(dump.folder.absolute())],
            dump.environment,
        )
        for call in dump.calls
        if call.kind == "api" and not call.is_backward and not call.is_frame
    ]


def dtype_of(entry: Tensor) -> str:
    return canonical_dtype(entry.dtype)


def tensor_entries(node: Node) -> list[Tensor]:
    return [item for _, item in walk(node) if isinstance(item, Tensor)]
