"""Source lines as a dump's stacks hold them. A local file of that name may be another version, or unrelated."""

import re
from collections.abc import Iterable

_FRAME = re.compile(r"File (.*), line (\d+), in .*?, \n (.*)", re.S)


def source_lines(frames: Iterable[str]) -> dict[str, str]:
    """The text of each frame's line, by `file:line`."""
    return {f"{match[1]}:{match[2]}": match[3].strip() for match in map(_FRAME.match, frames) if match}
