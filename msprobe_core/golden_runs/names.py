"""Where a test's golden runs are stored: `__msprobe__/MODULE/TEST.tar.xz`, and `TEST@BLOCK.tar.xz` for further ones."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import pytest

FOLDER = "__msprobe__"
SUFFIX = ".tar.xz"
_LONGEST_NAME = 90  # bytes. A file's name holds two of these


def file_name(text: str) -> str:
    """A name that every file system takes. Texts that differ, if only by case, get different names."""
    readable = re.sub(r"[^\w.\[\]-]+", "_", text).encode()[:_LONGEST_NAME].decode(errors="ignore")
    if readable == text.lower() == text:
        return text
    return f"{readable}~{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:8]}"


def stored_file(test: pytest.Item, block: str) -> Path:
    """`block` is empty for the first block without a name."""
    return _folder(test.path) / f"{_stem(test)}{'@' if block else ''}{file_name(block)}{SUFFIX}"


def stored_files(test: pytest.Item) -> set[Path]:
    stem = _stem(test)
    return {file for file in _folder(test.path).glob(f"*{SUFFIX}") if _owner(file) == stem}


def unused_files(tests: Iterable[pytest.Item]) -> Iterator[Path]:
    """Those of tests that their module has lost, and of modules that are gone. `tests` are all of their modules'."""
    by_module = defaultdict(list)
    for test in tests:
        by_module[test.path].append(test)
    for module, members in by_module.items():
        if files := list(_folder(module).glob(f"*{SUFFIX}")):
            stems = set(map(_stem, members))
            yield from (file for file in files if _owner(file) not in stems)
    for parent in {module.parent for module in by_module}:
        for file in (parent / FOLDER).glob(f"*/*{SUFFIX}"):
            if not (parent / f"{file.parent.name}.py").exists():
                yield file


def _folder(module: Path) -> Path:
    return module.parent / FOLDER / module.stem


def _stem(test: pytest.Item) -> str:
    classes = [node.name for node in test.listchain() if isinstance(node, pytest.Class)]
    return file_name(".".join([*classes, test.name]))


def _owner(file: Path) -> str:
    return file.name.removesuffix(SUFFIX).partition("@")[0]
