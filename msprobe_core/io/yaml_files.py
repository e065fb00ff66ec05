"""YAML within limits, and without YAML 1.1's octal numbers, base-60 numbers and dates."""

import re
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from msprobe_core.errors import MsprobeError

_DEEPEST = 32  # libyaml's composer recurses in C, and would overflow the stack
_MOST_ALIASED = 100_000  # values that aliases may add
_TYPED_AS_TEXT = re.compile(r"[-+]?0[\d_]+|[-+]?\d+(:[\d.]+)+|\d{4}-\d.*|=")


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    depth = 0

    def descend_resolver(self, parent: yaml.Node, index: Any) -> None:
        self.depth += 1
        if self.depth > _DEEPEST:
            raise yaml.MarkedYAMLError(None, None, f"it nests more than {_DEEPEST} levels deep", parent.start_mark)

    def ascend_resolver(self) -> None:
        self.depth -= 1

    def resolve(self, kind: type, value: str | None, implicit: Any) -> str:
        is_text = value is not None and _TYPED_AS_TEXT.fullmatch(value)
        return self.DEFAULT_SCALAR_TAG if is_text else super().resolve(kind, value, implicit)


def compose_yaml(text: str, path: Path | str) -> yaml.Node | None:
    """The file's one document, as nodes that know their lines. None if it is empty."""
    try:
        documents = [node for node in yaml.compose_all(text.replace(":\xa0", ": "), _Loader) if node.value]
    except yaml.YAMLError as error:
        raise _invalid(error, path) from None
    if len(documents) > 1:
        line = documents[1].start_mark.line + 1
        raise MsprobeError(f"{path}, line {line}: a second document begins here. Remove the `---` before it.")
    expanded = list(documents) if "*" in text else []
    for node in expanded:
        if isinstance(node, yaml.CollectionNode):
            expanded += chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        if len(expanded) > len(text) + _MOST_ALIASED:  # without aliases, there are fewer nodes than characters
            raise MsprobeError(f"{path}: its aliases stand for more than {_MOST_ALIASED:,} values. Use fewer.")
    return documents[0] if documents else None


def load_yaml(text: str, path: Path | str) -> Any:
    document = compose_yaml(text, path)
    try:
        return document and _Loader("").construct_document(document)
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:  # a tag that does not fit its value
        raise _invalid(error, path) from None


def _invalid(error: Exception, path: Path | str) -> MsprobeError:
    mark = getattr(error, "problem_mark", None)
    reason = str(getattr(error, "problem", None) or getattr(error, "reason", error))
    hint = " Put a name that begins with * in quotes." if "alias" in reason else ""
    return MsprobeError(f"{path}{f', line {mark.line + 1}' if mark else ''}: this is not valid YAML ({reason}).{hint}")
