"""Read a configuration file in YAML, or in JSON with comments and trailing commas."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import hjson

from msprobe_core.errors import MsprobeError
from msprobe_core.io.text import read_text

_BARE_VALUE = re.compile(r"[^\s,\]}#/]*")


class _CommentedJson(hjson.HjsonDecoder):
    """Hjson whose bare values are JSON's. Its own would make text of `NaN,` and `True,`, and an integer of `1.0`."""

    def __init__(self, path: Path) -> None:
        super().__init__(object_pairs_hook=partial(_unique_keys, path))
        self.parse_tfnns = _bare_value
        self.scan_once, self.scan_object_once = hjson.decoder.make_scanner(self)


def read_document(path: Path) -> Any:
    """The file's suffix tells YAML from JSON."""
    if path.suffix.lower() in (".yaml", ".yml"):
        from msprobe_core.io.yaml_files import load_yaml

        return load_yaml(read_text(path), path)
    text = read_text(path)
    if not text.strip():
        raise MsprobeError(f"{path} is not valid JSON. The file is empty.")
    try:
        return _CommentedJson(path).decode(text)
    except hjson.HjsonDecodeError as error:
        reason = error.msg.partition(" %")[0]  # some have a placeholder that hjson does not fill
        hint = _hint(reason, text[error.pos : error.pos + 1])
        raise MsprobeError(f"{path}, line {error.lineno}: this is not valid JSON ({reason}).{hint}") from None
    except IndexError:
        raise MsprobeError(f"{path} is not valid JSON: it ends inside a comment or a text.") from None
    except RecursionError:
        raise MsprobeError(f"{path} is nested too deeply to read. Check that it is the right file.") from None


def _bare_value(decoder: object, text: str, start: int) -> tuple[Any, int]:
    token = next(_BARE_VALUE.finditer(text, start))[0]
    try:
        return json.loads(token), start + len(token)
    except ValueError as error:
        raise hjson.HjsonDecodeError("Expecting a value", text, start + getattr(error, "pos", 0)) from None


def _unique_keys(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    unique: dict[str, Any] = {}
    for key, value in pairs:
        if unique.setdefault(key, value) is not value and unique[key] != value:
            raise MsprobeError(f"{path} gives {key!r} twice, with different values. Keep one of them.")
    return unique


def _hint(reason: str, found: str) -> str:
    if "escape" in reason:
        return " Write a path with / or with doubled backslashes."
    return "" if found.isascii() else f" It has {found!r} where plain ASCII punctuation belongs."
