"""The frames of a call's stack, as stack.json spells them."""

import re
from collections.abc import Iterable

_FRAME = re.compile(r"File (.*?), line (\d+), in [^\n]*(?:\n(.*))?", re.S)


def spell_frame(file: str, line: int, function: str, code: str) -> str:
    return f"File {file}, line {line}, in {function}, \n {code}"


def source_lines(frames: Iterable[str]) -> dict[str, str]:
    """By `file:line`, in order, the text of each frame's line as it ran. A local file may be another version."""
    return {f"{match[1]}:{match[2]}": (match[3] or "").strip() for match in map(_FRAME.match, frames) if match}
