"""YAML for mapping files: every value is text, and knows its line."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from msprobe_core.errors import MsprobeError
from msprobe_core.io.text import read_text
from msprobe_core.io.yaml_files import compose_yaml

LARGEST_FILE = 256 << 20  # bytes: two million rows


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
        if isinstance(self.value, list):
            return self.value
        return [self] if self.value else []

    def pairs(self, expected: str) -> list[tuple["Written", "Written"]]:
        if self.value and not isinstance(self.value, dict):
            raise self.error(f"expected {expected}, with a space after the colon")
        return list(self.value.values()) if self.value else []


def read_yaml(path: Path) -> Written:
    if path.is_file() and path.stat().st_size > LARGEST_FILE:
        raise MsprobeError(f"{path} is larger than {LARGEST_FILE >> 20} MiB. Check that it is the mapping file.")
    document = compose_yaml(read_text(path), path)
    return _written(document, str(path)) if document else Written("", str(path), 1)


def _written(node: yaml.Node, file: str) -> Written:
    value = node.value
    if isinstance(node, yaml.SequenceNode):
        value = [_written(item, file) for item in value]
    elif isinstance(node, yaml.MappingNode):
        value = {}
        for key, item in ((_written(key, file), _written(item, file)) for key, item in node.value):
            earlier, other = value.setdefault(key.text("a name before the colon"), (key, item))
            if earlier is not key and not (isinstance(item.value, str) and item.value == other.value):
                raise key.error(f"{key.value!r} already stands on line {earlier.line}. Keep one of the two")
    return Written(value, file, node.start_mark.line + 1)
