"""Read text, JSON and YAML as people save them, and write files that appear whole or not at all."""

import codecs
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from msprobe_core.errors import MsprobeError

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|#[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or GBK, with or without a byte-order mark, with `\\n` line ends."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise MsprobeError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in raw[:2]:
        encodings = ["utf-16-be" if raw[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8-sig", "gb18030"]
    for encoding in encodings:
        try:
            return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError:
            continue
    raise MsprobeError(f"{path} is not text in UTF-8, UTF-16 or GBK. Save it as UTF-8.")


def read_document(path: Path) -> Any:
    """The content of a YAML file, or of a JSON file in which comments and trailing commas are allowed."""
    text = read_text(path)
    try:
        return _parse_yaml(text, path) if path.suffix.lower() in (".yaml", ".yml") else _parse_json(text, path)
    except RecursionError:
        raise MsprobeError(f"{path} is nested too deeply to read. Check that it is the right file.") from None


def _parse_json(text: str, path: Path) -> Any:
    # Line breaks inside a comment stay, so that an error points at the right line.
    text = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    text = _TRAILING_COMMA.sub(lambda match: match[1] or "", text)
    try:
        return json.loads(text, object_pairs_hook=partial(_unique_keys, path))
    except json.JSONDecodeError as error:
        hint = _hint(text[error.pos : error.pos + 1]) if text.strip() else " The file is empty."
        raise MsprobeError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}).{hint}") from None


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


def _parse_yaml(text: str, path: Path) -> Any:
    import yaml

    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else str(path)
        raise MsprobeError(f"{place}: this is not valid YAML ({getattr(error, 'problem', error)}).") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once the block has succeeded."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
