"""Read hyper-parameters from launch scripts and configuration files. A script is parsed, and never run."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msprobe_core.config_check.environment import REDACTED, VARIABLES, is_secret_variable
from msprobe_core.errors import MsprobeError
from msprobe_core.io.documents import read_document
from msprobe_core.io.text import read_text

_LONGEST = 1 << 20  # characters of a script, and of a variable's value
# shlex takes the `#` of `$#` for a comment, and knows neither arrays nor `$(...)`.
_WORD = r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\$\([^\n)]*\)+|`[^`]*`|\\.|[^\s;&|()<>"'\\])+"""
_TOKEN = re.compile(
    rf"#[^\n]*|\d*[<>]+&?[ \t]*(?:{_WORD})?|(?P<array>\w+\+?=\((?:\$\([^)]*\)|#[^\n]*|[^)#])*\))|(?P<word>{_WORD})"
    r"|(?P<end>[\n;&|()])",
    re.DOTALL,
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_REFERENCE = re.compile(r"\$(\w+)|\$\{(\w+)(?:\[[@*]\])?(?::?[-=]([^}]*))?\}")
_LAUNCHER = re.compile(r"(.*/)?(torchrun|msrun|deepspeed|accelerate|mpirun|torch\.distributed\.(launch|run))")
_PYTHON = re.compile(r"(.*/)?python[\d.]*|.*\.py")
_FLAG = re.compile(r"(?:--|-(?=[A-Za-z]\b|[A-Za-z_]{2}))([\w.-]+)(?:=(.*))?", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.]*)=(.*)", re.DOTALL)


def read_hyperparameters(paths: Iterable[Path]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path in paths:
        if path.suffix.lower() not in (".yaml", ".yml", ".json"):
            found |= _from_script(path)
        elif isinstance(document := read_document(path), dict):
            found |= flatten(document, ".")
        else:
            raise MsprobeError(f"{path} must hold keys with values, such as `lr: 0.001`.")
    return found


def flatten(nested: Mapping[Any, Any], joint: str, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        name = f"{prefix}{key}"
        flat |= flatten(value, joint, name + joint) if isinstance(value, dict) and value else {name: value}
    return flat


def parse_flags(words: Sequence[str]) -> dict[str, Any]:
    """`--key value`, `--key=value` and Hydra's `key=value`. A flag without a value is true."""
    values: dict[str, list[str]] = {}
    current: list[str] = []
    for word in words:
        if match := _FLAG.fullmatch(word) or _OVERRIDE.fullmatch(word):
            values[match[1]] = [] if match[2] is None else [match[2]]
            is_open = match[2] is None or sum(map(match[2].count, "[{")) > sum(map(match[2].count, "]}"))
            current = values[match[1]] if is_open else []
        elif word.endswith(".py"):
            current = []
        else:
            current.append(word)
    # `-m` and `-u` are options of Python itself.
    return {key: " ".join(items) if items else True for key, items in values.items() if key not in ("m", "u")}


def _from_script(path: Path) -> dict[str, Any]:
    text = read_text(path)
    if len(text) > _LONGEST:
        raise MsprobeError(f"{path} is longer than {_LONGEST:,} characters. Check that it is the launch script.")
    variables: dict[str, str] = {}
    commands: list[list[str]] = [[]]
    for token in _TOKEN.finditer(re.sub(r"\\[ \t]*\n", " ", text)):
        word = token["word"] or (token["array"] and re.sub(r"(?m)(?<![^\s(])#.*|(?<==)\(|\)\Z", "", token["array"]))
        if token["end"]:
            commands.append([])
        elif word and (match := _ASSIGNMENT.fullmatch(word)) and not commands[-1]:
            value = variables.get(match[1], "") + " " if match[2] else ""
            variables[match[1]] = (
                REDACTED if is_secret_variable(match[1]) else value + _expand(match[3], variables, path)
            )
        elif word and (commands[-1] or word not in ("export", "local", "then", "else", "do", "declare", "-a")):
            commands[-1] += _expand(word, variables, path).split()
    commands = [words for words in commands if words and words[0] not in ("echo", "printf", "pkill", "pip", "which")]
    for program in (_LAUNCHER, _PYTHON):
        # Of several programs, the one with the most settings is the training, and the others prepare it.
        starts = ((words, [bool(program.fullmatch(word)) for word in words]) for words in commands)
        if candidates := [parse_flags(words[marks.index(True) + 1 :]) for words, marks in starts if any(marks)]:
            return max(candidates, key=len) | {name: variables[name] for name in VARIABLES if name in variables}
    raise MsprobeError(f"{path} starts no training: it has no torchrun, msrun or python. Give the script that has.")


def _expand(word: str, variables: Mapping[str, str], path: Path) -> str:
    """Without quotes, and with the script's own variables filled in. Those of the environment may be secret."""
    if sum(len(variables.get(match[1] or match[2], "")) for match in _REFERENCE.finditer(word)) > _LONGEST:
        raise MsprobeError(f"{path} has a variable of more than {_LONGEST:,} characters. Check that it is right.")
    filled = _REFERENCE.sub(
        lambda match: variables.get(match[1] or match[2], match[0] if match[3] is None else match[3]), word
    )
    return re.sub(r"""\\?["']""", "", filled)
