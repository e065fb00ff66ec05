"""The frames of a call's stack, as stack.json spells them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_FRAME = re.compile(r"File (.*?), line (\d+), in ([^\n]*)(?:\n(.*))?", re.S)


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    code: str

    @property
    def source(self) -> str:
        return f"{self.file}:{self.line}"


def spell_frame(file: str, line: int, function: str, code: str) -> str:
    return f"File {file}, line {line}, in {function}, \n {code}"


def source_lines(frames: Iterable[str]) -> dict[str, str]:
    """By `file:line`, in order, the text of each frame's line as it ran. A local file may be another version."""
    return {frame.source: frame.code for frame in parse_frames(frames)}


def parse_frames(frames: Iterable[str]) -> list[Frame]:
    matches = filter(None, map(_FRAME.match, frames))
    return [Frame(match[1], int(match[2]), match[3].rstrip(", "), (match[4] or "").strip()) for match in matches]
