"""A recorded step in memory: calls, and the tensors and plain values that they took and gave."""

from __future__ import annotations

import math
from binascii import a2b_base64
from dataclasses import dataclass, field
from pathlib import Path
from sys import intern
from typing import Any

from msprobe_core.dump.entries import STATISTICS, Entry
from msprobe_core.dump.names import Kind, parse_name
from msprobe_core.dump.tensors.store import read_tensor
from msprobe_core.numerics.dtypes import Array, canonical_dtype

_SECTIONS = {
    "input_args": "input",
    "input_kwargs": "kwargs",
    "input": "input",
    "parameters": "parameters",
    "buffers": "buffers",
    "output": "output",
    "buffers_after": "buffers_after",
}


class Leaf:
    """One tensor or plain value of a record."""

    __slots__ = ("call", "entry", "is_tensor", "path", "section")

    def __init__(self, call: Call, section: str, path: str, entry: Entry) -> None:
        self.call = call
        self.section = section
        """`input`, `kwargs`, `parameters`, `buffers`, `output` or `buffers_after`."""
        self.path = path
        """Its place in the record, such as `input.0` or `parameters.weight`."""
        self.entry = entry
        self.is_tensor = "shape" in entry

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
            names = self.call.body.get("arg_names", ())
            return names[int(position)] + dot + rest if position.isdigit() and int(position) < len(names) else self.path
        return key if key and self.section != "output" else self.path

    @property
    def value(self) -> Any:
        return self.entry.get("value")

    @property
    def dtype(self) -> str:
        return canonical_dtype(self.entry["dtype"])

    @property
    def shape(self) -> list[int]:
        return self.entry["shape"]

    @property
    def size(self) -> int:
        return math.prod(self.entry["shape"])

    @property
    def statistics(self) -> tuple[float | None, ...]:
        """Max, Min, Mean and Norm: of the finite elements, where the dump has those."""
        return tuple(map(self.entry.get("finite", self.entry).get, STATISTICS))

    @property
    def norm(self) -> float:
        """The norm of the finite elements; 0 if unknown."""
        norm = abs(self.entry.get("finite", self.entry).get("Norm") or 0.0)
        return norm if norm < math.inf else 0.0

    @property
    def nonfinite(self) -> frozenset[str]:
        """Which of `nan`, `posinf` and `neginf` the tensor is known to hold."""
        entry = self.entry
        if "nonfinite" in entry:
            return frozenset(kind for kind, count in entry["nonfinite"].items() if count)
        high, low = entry.get("Max"), entry.get("Min")
        found = (("nan", high != high), ("posinf", high == math.inf), ("neginf", low == -math.inf))
        return frozenset(kind for kind, present in found if present)

    @property
    def fingerprint(self) -> bytes | None:
        text = self.entry.get("fingerprint")
        return a2b_base64(text) if text else None


class Call:
    """One record: a forward or backward call, a module's parameter gradients, or a saved variable."""

    __slots__ = (
        "_leaves", "backward", "body", "children", "forward", "index", "is_backward", "is_frame", "kind", "module",
        "name", "number", "op", "parent", "prefix", "stack",
    )  # fmt: skip

    kind: Kind

    def __init__(self, name: str, body: Entry, is_frame: bool = False) -> None:
        self.name = name
        self.body = body
        self.is_frame = is_frame
        """Whether it stands outside the peer's `data`: the root, an optimizer step, or a module that was left out."""
        self.kind, self.prefix, path, self.op, self.number, self.is_backward = parse_name(name)
        self.module: str = body.get("module", path)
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
        self._leaves: list[Leaf] | None = None

    def __repr__(self) -> str:
        return f"Call({self.name})"

    @property
    def leaves(self) -> list[Leaf]:
        """Every tensor and plain value: inputs, parameters, buffers, then outputs."""
        if self._leaves is None:
            self._leaves = []
            if self.kind == "parameters_grad":
                for key, gradients in self.body.items():
                    if isinstance(gradients, list):
                        self._add_leaves("output", key, gradients[0] if len(gradients) == 1 else gradients)
            elif self.kind == "debug":
                self._add_leaves("output", "", self.body["value"])
            else:
                for key, section in _SECTIONS.items():
                    if self.body.get(key):
                        self._add_leaves(section, section, self.body[key])
        return self._leaves

    def _add_leaves(self, section: str, path: str, node: Any) -> None:
        leaves = self._leaves
        assert leaves is not None
        if type(node) is dict and type(node.get("type")) is str:
            leaves.append(Leaf(self, section, path, node))
        elif type(node) in (list, dict):
            prefix = f"{path}." if path else ""
            for key, item in enumerate(node) if type(node) is list else node.items():
                if type(item) is dict and type(item.get("type")) is str:  # the usual case, without another call
                    leaves.append(Leaf(self, section, intern(f"{prefix}{key}"), item))
                else:
                    self._add_leaves(section, f"{prefix}{key}", item)

    def tensors(self, *sections: str) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.is_tensor and leaf.section in sections]

    @property
    def source(self) -> str:
        """`file:line` of the user's code that made the call; empty if unknown."""
        return (self.forward or self).body.get("source", "")

    def ancestors(self) -> list[Call]:
        """The calls around this one, innermost first."""
        chain = []
        call = self.parent
        while call is not None:
            chain.append(call)
            call = call.parent
        return chain


@dataclass
class Dump:
    """One step of one rank."""

    folder: Path
    header: dict[str, Any]
    """The keys of dump.json other than its records."""
    calls: list[Call]
    problems: list[str] = field(default_factory=list)
    """Why the dump is incomplete; empty if it is whole."""

    @property
    def framework(self) -> str:
        return self.header["framework"]

    @property
    def level(self) -> str:
        return self.header.get("level", "")

    @property
    def environment(self) -> dict[str, Any]:
        return self.header.get("environment", {})

    def load(self, leaf: Leaf) -> Array:
        """The saved tensor of a leaf that has a `data_name`. Raises OSError or ValueError with the reason."""
        return read_tensor(self.folder, leaf.entry["data_name"])
