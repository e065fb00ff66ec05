"""Where in the target's code a line of the golden run is missing."""

from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath

from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.locate.helper_functions import own_frames
from msprobe_core.compare.locate.site import Site
from msprobe_core.compare.pair.pairing import Pairing
from msprobe_core.dump.records import Call
from msprobe_core.dump.stacks import Frame, parse_frames


def site_of_missing(pairing: Pairing, value: Observation, theirs: list[Call]) -> Site:
    """`theirs` are the golden calls, in order, for which the target has nothing."""
    missing = theirs[-1]
    while missing.parent is not None and missing.parent not in pairing.reverse:
        missing = missing.parent  # a whole module is missing, and with it the line that calls it
    around = pairing.reverse[missing.parent] if missing.parent else None
    ours = pairing.target.children.get(around, [])
    source = _same_place(missing, ours, pairing.golden.children[missing.parent])
    # In a port no line reads the same. The line is then missing before the call that shows it, or at the end.
    following = [call for call in (value.call, *value.call.ancestors()) if call.parent is around] or ours[-1:]
    source = source or next((call.source for call in following), "")
    site = Site.of(around, source) if around else Site(value.call, "", source)
    return site._replace(missing=missing)


def _same_place(missing: Call, ours: list[Call], theirs: list[Call]) -> str:
    """Count from the nearest line that both runs have. Empty if they have none."""
    own_lines, frames = _unique_lines(ours), [frame for _, frame in own_frames(missing)]
    if not frames:
        return ""
    functions = {function for function, _ in own_lines}
    # If a whole function is not run, the line that calls it is missing.
    wanted = next((frame for frame in frames if frame.function in functions), frames[0])
    shared = [
        (abs(golden.line - wanted.line), own.file, own.line - golden.line)
        for text, golden in _unique_lines(theirs).items()
        if (own := own_lines.get(text)) and golden.file == wanted.file and _is_near(own, golden, wanted)
    ]
    if not shared:
        return ""
    _, file, shift = min(shared)
    return f"{file}:{max(1, wanted.line + shift)}"


def _is_near(own: Frame, golden: Frame, wanted: Frame) -> bool:
    """Whether a line that both runs have tells where another one is: it is in its function, or in one same file."""
    is_unmoved = (PurePath(own.file).name, own.line) == (PurePath(golden.file).name, golden.line)
    return is_unmoved or golden.function == wanted.function


def _unique_lines(calls: Iterable[Call]) -> dict[tuple[str, str], Frame]:
    """By their function and text. A text that stands in two lines tells no place."""
    stacks = {id(call.stack): call.stack for call in calls}
    frames = parse_frames({frame for stack in stacks.values() for frame in stack})
    counts = Counter((frame.function, frame.code) for frame in frames)
    return {text: frame for frame in frames if frame.code and counts[text := (frame.function, frame.code)] == 1}
