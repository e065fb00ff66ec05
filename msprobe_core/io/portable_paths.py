"""Paths as they are written to files: relative to the project or the package, so that they name no user or machine."""

import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_HOMES = ("home", "Users")
_ABSOLUTE_PATH = re.compile(r"(?<![^\s'\"`(=\[])/[^\s'\"`:,;()/]+/[^\s'\"`:,;()]+")


def portable_path(path: str | PurePath, project: Path | None = None) -> str:
    """From its package, `project` or else the working directory, or a folder of `sys.path`; else its last parts."""
    whole = PurePath(os.path.normpath(path))
    if not whole.is_absolute():
        return str(path)
    installed = [place for place, part in enumerate(whole.parts[:-1]) if part in _PACKAGE_FOLDERS]
    if installed:
        return str(PurePath(*whole.parts[installed[-1] + 1 :]))
    for root in _roots(project):
        if whole.is_relative_to(root) and not _is_above_a_home(root):
            return str(whole.relative_to(root))
    return whole.name if _is_above_a_home(whole.parent.parent) else str(PurePath(*whole.parts[-2:]))


def with_portable_paths(message: str) -> str:
    return _ABSOLUTE_PATH.sub(lambda match: portable_path(match[0]), message)


def same_place(first: str, second: str) -> bool:
    """Of two paths, or two `file:line`. One may begin further up: a released dump has absolute paths."""
    return first == second or first.endswith(f"/{second}") or second.endswith(f"/{first}")


def _roots(project: Path | None) -> Iterator[PurePath]:
    yield PurePath(sysconfig.get_path("stdlib"))
    with suppress(OSError):  # the working directory may have been deleted
        yield project or Path.cwd()
    imported = [PurePath(entry) for entry in sys.path if isinstance(entry, str)]
    yield from sorted(imported, key=lambda root: -len(root.parts))


def _is_above_a_home(folder: PurePath) -> bool:
    """Whether a path from there would begin with a user's name."""
    return not folder.name or folder.name in _HOMES or folder in PurePath(os.environ.get("HOME", "")).parents
