"""The grammar of record names, and the file names that follow from them."""

import re
from sys import intern
from typing import Literal

import xxhash
from msgspec import Struct

Kind = Literal["api", "module", "parameters_grad", "debug", "optimizer"]

ACCUMULATED = "accumulated_grad"
"""In place of `parameters_grad`, it names the frame with the sums that a module's parameters then hold."""
UNKNOWN_CLASS = "Unknown"
"""Stands for the class of a module where the runtime does not tell it."""

# A name's ending gives its kind, whatever its prefix: `forward.0` for a module, and `0.forward` for an API.
_ENDING = rf"(forward|backward|parameters_grad|{ACCUMULATED})"
_MODULE = re.compile(rf"([^.]+)\.(?:(.*)\.)?([^.]+)\.{_ENDING}\.(\d{{1,9}})", re.S)
_UNNUMBERED_MODULE = re.compile(rf"(Module|Cell)\.(?:(.*)\.)?([^.]+)\.{_ENDING}()", re.S)  # of mindstudio-probe
_API = re.compile(r"([^.]+)\.(.+)\.(\d{1,9})\.(forward|backward)", re.S)
_DEBUG = re.compile(r"(.*)\.(\d{1,9})(?:\.debug)?", re.S)
_OPTIMIZER = re.compile(r"Optimizer\.(.+)\.step\.(\d{1,9})")
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|\ud800-\udfff]')
_LONGEST_STEM = 200  # bytes; file systems allow 255, and a digest and a suffix follow


class Name(Struct, gc=False):
    kind: Kind
    prefix: str
    path: str
    """A module's dotted path; empty for the root and for anything else."""
    op: str
    """The API's name, the module's class, or the name given to `save`."""
    number: int
    backward: bool


def parse_name(name: str) -> Name:
    is_numbered = name[-1:].isdigit()  # the pattern takes long to fail
    if match := (is_numbered and _MODULE.fullmatch(name)) or _UNNUMBERED_MODULE.fullmatch(name):
        prefix, path, op, direction, number = match.groups("")
        kind: Kind = "parameters_grad" if direction in ("parameters_grad", ACCUMULATED) else "module"
        return Name(kind, intern(prefix), path, intern(op), int(number or 0), direction != "forward")
    if match := _API.fullmatch(name):
        prefix, op, number, direction = match.groups()
        return Name("api", intern(prefix), "", intern(op), int(number), direction == "backward")
    if match := _OPTIMIZER.fullmatch(name):
        return Name("optimizer", "Optimizer", "", match[1], int(match[2]), False)
    if match := _DEBUG.fullmatch(name):
        return Name("debug", "", "", match[1], int(match[2]), match[1].endswith("_grad"))
    return Name("debug", "", "", name, 0, False)


def holds_gradients(name: str) -> bool:
    """Whether the keys of this record are the names of parameters, which may be any of a record's own."""
    return "_grad" in name and parse_name(name).kind == "parameters_grad"


def other_direction(name: str, direction: str) -> str:
    """The name of the `forward` or `backward` record of the same call."""
    head, _, last = name.rpartition(".")
    return f"{head.rpartition('.')[0]}.{direction}.{last}" if last.isdigit() else f"{head}.{direction}"


def file_name(row: str, suffix: str) -> str:
    """The file of a tensor: its row's name, or a shortened one with a digest where that cannot be a file name."""
    if len(row) * 4 > _LONGEST_STEM or not row.isascii() or _UNSAFE.search(row):
        raw = row.encode(errors="replace")
        stem = _UNSAFE.sub("_", row).encode()[:_LONGEST_STEM].decode(errors="ignore")
        if stem != row:
            return f"{stem}-{xxhash.xxh3_64_hexdigest(raw)}{suffix}"
    return row + suffix
