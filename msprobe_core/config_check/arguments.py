"""Turn a command line into settings. Every word ends up in a key or in a value."""

import re
from collections.abc import Sequence
from typing import Any

from msprobe_core.config_check.shell.commands import PYTHON
from msprobe_core.config_check.shell.state import starts_unresolved
from msprobe_core.io.free_text import digest, is_digest, is_setting

LAUNCHER = re.compile(r"(.*/)?(torchrun|msrun|deepspeed|accelerate|mpirun|torch\.distributed\.(launch|run))")
_FLAG = re.compile(r"(?:--(?=\w)|-(?=[A-Za-z]\b|[A-Za-z_]{2}))([\w.-]+)(?:=(.*))?", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.-]*)=(?!=)(.*)", re.DOTALL)
_MOST_SHORT_OPTIONS = 3  # in one word, as in `-xzf`
_MODULE = re.compile(r"[\w.]+")


def parse_flags(words: Sequence[str]) -> dict[str, Any]:
    """`--key value`, `--key=value` and Hydra's `key=value`. A flag without a value is true."""
    given: list[tuple[str, list[str]]] = []
    positional: list[str] = []
    current = positional
    for word in words:
        match = _FLAG.fullmatch(word) or _OVERRIDE.fullmatch(word)
        awaits_value = current is not positional and not current
        if match is None or (awaits_value and match.re is _OVERRIDE and not match[2]):  # base64 ends with `=`
            if starts_unresolved(word) and not awaits_value:
                current = positional
            current.append(word)
            continue
        given.append((_key(word, match[1]), [] if match[2] is None else [match[2]]))
        is_open = match[2] is None or sum(map(match[2].count, "[{")) > sum(map(match[2].count, "]}"))
        current = given[-1][1] if is_open else positional
    settings = _by_key(given)
    if positional:
        settings["(positional)"] = positional
    return settings


def _key(word: str, name: str) -> str:
    """After one dash, an unknown name may be a letter with its value, as in `-pswordfish`."""
    may_hold_value = word == f"-{name}" or word.startswith(f"-{name}=")
    return digest(name) if may_hold_value and len(name) > _MOST_SHORT_OPTIONS and not is_setting(name) else name


def _by_key(given: list[tuple[str, list[str]]]) -> dict[str, Any]:
    """Of a key that is repeated, a program may take the last value or all, so the earlier ones are kept too."""
    settings: dict[str, Any] = {}
    spellings: dict[str, list[str]] = {}
    for key, items in given:
        value: Any = items if len(items) > 1 else next(iter(items), True)
        if items[:1] and items[0].startswith(("[", "{")):
            value = " ".join(items)
        if key in settings:
            settings.setdefault(f"{key} (earlier)", []).append(settings[key])
        settings[key] = value
        spellings.setdefault(key.replace("_", "-").removeprefix("no-"), []).append(key)
    for name, keys in spellings.items():
        if len(set(keys)) > 1:  # as with `--bias --no-bias`, where the last one wins
            settings[f"{name} (order)"] = keys
    return settings


def parse_launch(words: Sequence[str]) -> dict[str, Any]:
    """The settings of a whole command, with the interpreter or launcher and the program that it starts."""
    start = next((place for place, word in enumerate(words) if LAUNCHER.fullmatch(word) or PYTHON.fullmatch(word)), 0)
    before, launcher, rest = list(words[:start]), words[start], list(words[start + 1 :])
    if re.fullmatch(r"(.*/)?python[\d.]*", launcher):
        launcher = re.sub(r"python3$", "python", launcher)
        if rest[:1] == ["-u"]:  # unbuffered output
            del rest[0]
        if rest[:2] in (["-m", "torch.distributed.run"], ["-m", "torch.distributed.launch"]):
            launcher, rest = "torchrun" if rest[1].endswith("run") else rest[1], rest[2:]
    settings = {f"before the launcher: {key}": value for key, value in parse_flags(before).items()}
    settings["(launcher)"] = launcher
    for place, word in enumerate(rest):
        is_module = word == "-m" and _MODULE.fullmatch("".join(rest[place + 1 : place + 2]))
        if is_module or (word.endswith(".py") and not word.startswith("-") and "=" not in word):
            end = place + 2 if is_module else place + 1
            settings["(program)"] = rest[end - 1]
            own = parse_flags(rest[:place])
            theirs = parse_flags(rest[end:])
            return settings | {f"launcher: {key}" if key in theirs else key: own[key] for key in own} | theirs
    return settings | parse_flags(rest)


def as_first_packed(settings: dict[str, Any]) -> dict[str, Any]:
    """What packs without `files.json` hold of these: the named ones' last values, as one text each."""
    return {
        key: " ".join(value) if isinstance(value, list) else value
        for key, value in settings.items()
        if (re.fullmatch(r"[\w.-]+", key) or is_digest(key)) and key not in ("m", "u")
    }
