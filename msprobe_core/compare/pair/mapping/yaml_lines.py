"""YAML for mapping files: every value is text, and knows its line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from msprobe_core.errors import MsprobeError
from msprobe_core.io.text import read_text

LARGEST_FILE = 256 << 20  # bytes: two million rows
_DEEPEST = 8  # the four formats nest three deep


class Written(NamedTuple):
    """Text, a list of `Written`, or a dict from text to the `Written` key and value."""

    value: Any
    file: str
    line: int

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}" if self.line else self.file

    def error(self, reason: str) -> MsprobeError:
        return MsprobeError(f"{self.place}: {reason}.")

    def text(self, expected: str) -> str:
        if not isinstance(self.value, str) or not self.value:
            raise self.error(f"expected {expected}")
        return self.value

    def items(self) -> list["Written"]:
        """A single value stands for a list of one."""
        return self.value if isinstance(self.value, list) else [self] * bool(self.value)

    def pairs(self, expected: str) -> list[tuple["Written", "Written"]]:
        if self.value and not isinstance(self.value, dict):
            raise self.error(f"expected {expected}, with a space after the colon")
        return list(self.value.values()) if self.value else []


def read_yaml(path: Path) -> Written:
    if path.is_file() and path.stat().st_size > LARGEST_FILE:
        raise MsprobeError(f"{path} is larger than {LARGEST_FILE >> 20} MiB. Check that it is the mapping file.")
    events = yaml.parse(read_text(path), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    try:
        nodes = (event for event in events if isinstance(event, yaml.NodeEvent))
        documents = [_compose(event, events, str(path), {}, 0) for event in nodes]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        reason = getattr(error, "problem", None) or getattr(error, "reason", error)
        raise Written("", str(path), mark.line + 1 if mark else 0).error(f"this is not valid YAML ({reason})") from None
    documents = [document for document in documents if document.value]
    if len(documents) > 1:
        raise documents[1].error("a second document begins here. Remove the `---` before it")
    return documents[0] if documents else Written("", str(path), 1)


def _compose(event: Any, events: Iterator[Any], file: str, anchors: dict[str, Written], depth: int) -> Written:
    here = Written("", file, event.start_mark.line + 1)
    if isinstance(event, yaml.AliasEvent):
        if event.anchor not in anchors:
            raise here.error(f"*{event.anchor} refers to no anchor. Put a name that begins with * in quotes")
        return anchors[event.anchor]
    if isinstance(event, yaml.ScalarEvent):
        value: Any = event.value
    elif depth == _DEEPEST:
        raise here.error(f"this nests more than {_DEEPEST} levels deep, which no mapping does")
    else:
        value = []
        while not isinstance(inner := next(events), yaml.CollectionEndEvent):
            value.append(_compose(inner, events, file, anchors, depth + 1))
        if isinstance(event, yaml.MappingStartEvent):
            value = _keyed(value)
    node = Written(value, file, here.line)
    if event.anchor:
        anchors[event.anchor] = node
    return node


def _keyed(alternating: list[Written]) -> dict[str, tuple[Written, Written]]:
    pairs: dict[str, tuple[Written, Written]] = {}
    for key, value in zip(alternating[::2], alternating[1::2]):
        earlier, other = pairs.setdefault(key.text("a name before the colon"), (key, value))
        if earlier is not key and not (isinstance(value.value, str) and value.value == other.value):
            raise key.error(f"{key.value!r} already stands on line {earlier.line}. Keep one of the two")
    return pairs
