"""Read the settings of a launch script or a configuration file."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msprobe_core.config_check.arguments import LAUNCHER, as_first_packed, parse_flags, parse_launch
from msprobe_core.config_check.directives import read_directives
from msprobe_core.config_check.environment import VARIABLES
from msprobe_core.config_check.shell.commands import PYTHON, commands_as_written, commands_of
from msprobe_core.config_check.shell.interpreter import ShellCommand
from msprobe_core.config_check.shell.words import LONGEST_TEXT, TooLongError
from msprobe_core.errors import MsprobeError
from msprobe_core.io.documents import read_document
from msprobe_core.io.text import read_text

UNREAD = "source: (arguments)"
"""The key that names a sourced file which could not be read."""
_STEPS = ("cd", "source", "write", "unparsed")  # the commands that cannot be the training


class FileSettings(NamedTuple):
    settings: dict[str, Any]
    as_written: dict[str, Any]
    """What a pack without `files.json` would hold of the file. Such packs followed no branch and no `source`."""


def is_document(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml", ".json"))


def read_settings(path: Path) -> FileSettings:
    if not is_document(path.name):
        return _from_script(path)
    document = read_document(path)
    if not isinstance(document, dict):
        raise MsprobeError(f"{path} must hold keys with values, such as `lr: 0.001`.")
    settings = flatten(document, ".")
    return FileSettings(settings, settings)


def flatten(nested: Mapping[Any, Any], joint: str, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        name = f"{prefix}{key}"
        inner = flatten(value, joint, name + joint) if isinstance(value, dict) and value else {name: value}
        for shared in [inner_key for inner_key in inner if inner_key in flat]:  # `a.b: 1` beside `a: {b: 2}`
            flat[f"{shared} (earlier)"] = flat[shared]
        flat |= inner
    return flat


def _from_script(path: Path) -> FileSettings:
    text = read_text(path)
    if len(text) > LONGEST_TEXT:
        raise MsprobeError(f"{path} is longer than {LONGEST_TEXT:,} characters. Check that it is the launch script.")
    try:
        commands = commands_of(text, path, os.environ)
        as_written = _as_written(text, path)
    except TooLongError:
        raise MsprobeError(
            f"{path} has a variable of more than {LONGEST_TEXT:,} characters, or loops without end. Check the script."
        ) from None
    except RecursionError:
        raise MsprobeError(f"{path} calls itself or nests too deeply to be read. Check the script.") from None
    main = _training(commands)
    if main is None:
        raise MsprobeError(f"{path} starts no training: it has no command with arguments. Give the script that has.")
    settings = _of_command(main) | read_directives(text)
    counts: Counter[str] = Counter()
    for command in commands:
        name = _label(command)
        counts[name] += 1
        if command is not main:
            label = name if counts[name] == 1 else f"{name} #{counts[name]}"
            settings |= {f"{label}: {key}": value for key, value in _of_other(command, main).items()}
    return FileSettings(settings, as_written)


def _training(commands: list[ShellCommand]) -> ShellCommand | None:
    """Of several programs, the one with the most settings is the training, and the others prepare it."""
    programs = [command for command in commands if command.words[0] not in _STEPS]
    for kind in (LAUNCHER, PYTHON):
        if candidates := [command for command in programs if any(map(kind.fullmatch, command.words))]:
            return max(candidates, key=lambda command: len(parse_flags(command.words)))
    candidates = [command for command in programs or commands if len(command.words) > 1]
    return max(candidates, key=lambda command: len(command.words), default=None)


def _label(command: ShellCommand) -> str:
    name = re.sub(r"^python[\d.]*$", "python", posixpath.basename(command.words[0]))
    return name if re.fullmatch(r"[a-z][a-z_-]*", name) else "command"


def _of_command(command: ShellCommand) -> dict[str, Any]:
    name, *arguments = command.words
    settings: dict[str, Any] = {"(arguments)": arguments} if name in _STEPS else parse_launch(command.words)
    settings |= {f"export {variable}": value for variable, value in command.exports.items()}
    if command.condition:
        settings["(condition)"] = command.condition
    if command.input:
        settings["(input)"] = command.input
    return settings


def _of_other(command: ShellCommand, training: ShellCommand) -> dict[str, Any]:
    """Without the variables that the training has too, so that each is listed once."""
    shared = {f"export {name}" for name, value in command.exports.items() if training.exports.get(name) == value}
    return {key: value for key, value in _of_command(command).items() if key not in shared}


def _as_written(text: str, path: Path) -> dict[str, Any]:
    commands, variables = commands_as_written(text, path)
    commands = [re.sub("[\"']", "", " ".join(words)).split() for words in commands]
    commands = [words for words in commands if words and words[0] not in ("echo", "printf", "pkill", "pip", "which")]
    for kind in (LAUNCHER, PYTHON):
        starts = ((words, [bool(kind.fullmatch(word)) for word in words]) for words in commands)
        launches = [parse_launch(words[marks.index(True) :]) for words, marks in starts if any(marks)]
        if launches:
            settings = max(map(as_first_packed, launches), key=len)
            return settings | {f"export {name}": variables[name] for name in VARIABLES if name in variables}
    return {}
