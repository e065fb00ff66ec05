"""Find the files that a script reads."""

import posixpath
from pathlib import Path

from msprobe_core.config_check.shell.state import HOME_FOLDER, SCRIPT_FOLDER, START_FOLDER, is_resolved
from msprobe_core.config_check.shell.words import LONGEST_TEXT
from msprobe_core.errors import MsprobeError
from msprobe_core.io.text import read_text


def absolute(folder: str, name: str) -> str:
    """`..` stays, since what lies above the folders that stand for others is not known."""
    return "/".join(part for part in posixpath.join(folder, name).split("/") if part != ".").rstrip("/") or "/"


def read_named(name: str, script: Path) -> list[str]:
    """The texts that an absolute name may stand for: the script may be started from its own folder or from ours."""
    if not is_resolved(name):
        return []
    name = name.replace(SCRIPT_FOLDER, str(script.parent), 1).replace(HOME_FOLDER, posixpath.expanduser("~"), 1)
    texts = []
    for start in (script.parent, Path.cwd()):
        path = Path(name.replace(START_FOLDER, str(start), 1))
        try:
            if path.is_file() and 0 < path.stat().st_size <= LONGEST_TEXT:
                texts.append(read_text(path))
        except (OSError, ValueError, MsprobeError):
            continue  # the caller compares the name instead
    return list(dict.fromkeys(texts))
