"""The path that each rank's module has in the whole model."""

from collections import defaultdict
from collections.abc import Iterator

from msprobe_core.compare.align.structure.batches import Batch
from msprobe_core.compare.align.structure.outline import dotted
from msprobe_core.ops.paths import prefixes

Paths = dict[tuple[int, str], str]
"""By rank, and by the path that the module has there."""


def chain_stages(batches: list[Batch]) -> Paths:
    """Layers that a stage numbers afresh are numbered on from the stage before."""
    passes = [forward_pass for batch in batches for forward_pass in batch.passes]
    stages_of: dict[int, set[int]] = defaultdict(set)
    for forward_pass in passes:
        stages_of[forward_pass.rank].add(forward_pass.stage)
    stages: dict[int, Paths] = defaultdict(dict)
    for forward_pass in passes:
        chunk = (
            forward_pass.calls[0].path if len(stages_of[forward_pass.rank]) > 1 else ""
        )  # its index in the rank's list of models
        for call in forward_pass.walk():
            stages[forward_pass.stage][forward_pass.rank, call.path] = call.path.removeprefix(chunk).lstrip(".")
    numbered = (found for paths in stages.values() for path in paths.values() for found in numbers(path))
    containers = {prefix for above, _, _ in numbered for prefix in prefixes(above)} | {""}
    whole: Paths = {}
    for stage, paths in sorted(stages.items()):
        whole |= _after(set(whole.values()), paths, containers, stage)
    return whole


def _after(earlier: set[str], paths: Paths, containers: set[str], stage: int) -> Paths:
    used, own = (_outermost_numbers(side) for side in (earlier, set(paths.values())))
    shifts = {above: max(used[above]) + 1 - min(own[above]) for above in own if own[above] & used[above]}

    def renamed(path: str) -> str:
        above, number, below = next(numbers(path), ("", None, ""))
        if number is not None:
            return dotted(above, str(number + shifts.get(above, 0)), below)
        clashes = any(prefix in earlier and prefix not in containers for prefix in prefixes(path))
        return f"stage{stage}.{path}" if clashes else path

    return {place: renamed(path) for place, path in paths.items()}


def _outermost_numbers(paths: set[str]) -> dict[str, set[int]]:
    found = defaultdict(set)
    for path in paths:
        for above, number, _ in list(numbers(path))[:1]:
            found[above].add(number)
    return found


def numbers(path: str) -> Iterator[tuple[str, int, str]]:
    """Each number in a path, with what stands before and after it."""
    parts = path.split(".")
    for place, part in enumerate(parts):
        if part.isdecimal():
            yield ".".join(parts[:place]), int(part), ".".join(parts[place + 1 :])
