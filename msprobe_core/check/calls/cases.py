"""The unit of work: one API call with its backward passes, as plain data that can go to another process."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from msprobe_core.check.calls.serialisation import read_array
from msprobe_core.dump.entries import Entry
from msprobe_core.dump.records import Dump
from msprobe_core.dump.tensors.store import TENSOR_FOLDER, read_tensor
from msprobe_core.numerics.dtypes import Array, canonical_dtype, numpy_dtype

UNKNOWN_OP = "unknown op"
_INPUTS = ("input_args", "input_kwargs")


class Unjudgeable(Exception):
    """A call cannot be judged. The message is the reason."""


@dataclass
class Case:
    name: str
    """The record's name without its direction, such as `Torch.matmul.0`."""
    framework: str
    prefix: str
    op: str
    forward: Entry
    backward: list[Entry] = field(default_factory=list)
    stores: list[str] = field(default_factory=list)
    """Where its tensors lie: a dump's folder, or safetensors files."""
    environment: dict[str, Any] = field(default_factory=dict)

    @property
    def bare_op(self) -> str:
        """The op without what precedes a dot: mindstudio-probe writes a primitive as `attribute.Class`."""
        return self.op.rpartition(".")[2]

    @property
    def source(self) -> str:
        return str(self.forward.get("source") or "")

    @property
    def has_inputs(self) -> bool:
        """Whether the values of its inputs were saved, and not just their statistics."""
        return all("data_name" in entry for entry in tensor_entries([self.forward.get(key) for key in _INPUTS]))

    @property
    def has_results(self) -> bool:
        return self.has_inputs and all("data_name" in entry for entry in tensor_entries(self.forward.get("output")))

    def load(self, entry: Entry) -> Array:
        """The saved values of one of its tensors."""
        name = entry.get("data_name")
        if not isinstance(name, str):
            raise Unjudgeable("one of its tensors was not saved")
        try:
            array = self._find(name)
            if array.shape != tuple(entry["shape"]):
                raise ValueError(f"its shape is {list(array.shape)}, and the record says {entry['shape']}")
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

        def essence(entry: Entry) -> Any:
            values = self._content(entry) if by_values else None
            return [entry["dtype"], entry["shape"], entry.get("requires_grad"), values]

        forward = [self.forward.get(key) for key in (*_INPUTS, "output", "defaults")]
        backward = [[body.get(key) for key in ("input", "output", "gradient_of")] for body in self.backward]
        text = json.dumps([self.prefix, self.op, map_entries([forward, backward], essence)])
        return xxhash.xxh3_128_hexdigest(text.encode())

    def _content(self, entry: Entry) -> Any:
        if "data_name" not in entry:
            return [entry.get(key) for key in ("Min", "Max", "Mean", "Norm")]
        try:  # a dump stores equal contents as links to one file
            return (Path(self.stores[0]) / TENSOR_FOLDER / entry["data_name"]).stat().st_ino or entry["data_name"]
        except (OSError, TypeError, ValueError):
            return entry["data_name"]


def cases_of(dump: Dump) -> list[Case]:
    return [
        Case(
            call.name.removesuffix(".forward"),
            dump.framework,
            call.prefix,
            call.op,
            call.body,
            [backward.body for backward in call.backward],
            [str(dump.folder.absolute())],
            dump.environment,
        )
        for call in dump.calls
        if call.kind == "api" and not call.is_backward and not call.is_frame
    ]


def dtype_of(entry: Entry) -> str:
    return canonical_dtype(entry["dtype"])


def is_tensor(node: Any) -> bool:
    return isinstance(node, dict) and isinstance(node.get("type"), str) and "shape" in node and "dtype" in node


def leaves(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each tensor, plain value and None in a part of a record, with its path."""
    if isinstance(node, list) or (isinstance(node, dict) and not isinstance(node.get("type"), str)):
        for key, item in enumerate(node) if isinstance(node, list) else node.items():
            yield from leaves(item, f"{path}.{key}")
    else:
        yield path, node


def tensor_entries(node: Any) -> list[Entry]:
    return [leaf for _, leaf in leaves(node, "") if is_tensor(leaf)]


def map_entries(node: Any, change: Callable[[Entry], Any]) -> Any:
    """A copy of a part of a record, with each tensor's entry changed."""
    if is_tensor(node):
        return change(node)
    if isinstance(node, list):
        return [map_entries(item, change) for item in node]
    return {key: map_entries(item, change) for key, item in node.items()} if isinstance(node, dict) else node
