"""Read a configuration file in YAML, or in JSON with comments and trailing commas."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from msprobe_core.errors import MsprobeError
from msprobe_core.io.text import read_text

# The json5 package takes a third of a second for 20 KB, and does not know `#` comments.
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|#[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")


def read_document(path: Path) -> Any:
    """The file's suffix tells YAML from JSON."""
    if path.suffix.lower() in (".yaml", ".yml"):
        from msprobe_core.io.yaml_files import load_yaml

        return load_yaml(read_text(path), path)
    # Line breaks inside a comment stay, so that an error points at the right line.
    text = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), read_text(path))
    text = _TRAILING_COMMA.sub(lambda match: match[1] or "", text)
    try:
        return json.loads(text, object_pairs_hook=partial(_unique_keys, path))
    except json.JSONDecodeError as error:
        hint = _hint(text[error.pos : error.pos + 1]) if text.strip() else " The file is empty."
        raise MsprobeError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}).{hint}") from None
    except RecursionError:
        raise MsprobeError(f"{path} is nested too deeply to read. Check that it is the right file.") from None


def _unique_keys(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    unique: dict[str, Any] = {}
    for key, value in pairs:
        if unique.setdefault(key, value) is not value and unique[key] != value:
            raise MsprobeError(f"{path} gives {key!r} twice, with different values. Keep one of them.")
    return unique


def _hint(found: str) -> str:
    if found == "\\":
        return " Write a path with / or with doubled backslashes."
    return "" if found.isascii() else f" It has {found!r} where plain ASCII punctuation belongs."
