"""A worker's part for runs of different shape: read the ranks one at a time, and diagnose the assembled runs."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import replace

from msprobe_core.compare.align.alignment import Alignment, align
from msprobe_core.compare.align.rounds import Places, Round
from msprobe_core.compare.align.structure.outline import Outline
from msprobe_core.compare.combine.aligned import AlignedDiagnosis
from msprobe_core.compare.combine.diagnosis import Rules
from msprobe_core.compare.pair.mapping.files import Mappings
from msprobe_core.compare.pair.mapping.mapper import Mapper
from msprobe_core.dump.locations import Location
from msprobe_core.dump.records import Dump
from msprobe_core.errors import MsprobeError
from msprobe_core.plugins import Plugins

Reader = Callable[[Location, str], Dump]
"""Takes a dump's place, and whether it is the `target`'s or a `golden` one."""


def diagnose_round(
    dumps: Round, read: Reader, mappings: Mappings | None, plugins: Plugins, rules: Rules
) -> AlignedDiagnosis:
    ours = _outlines(dumps.target, "target", read, mappings)

    def aligned_with(places: Places, noise: Alignment | None = None) -> Alignment:
        mapping = None if mappings is None else lambda *sides: Mapper(mappings)(*sides)
        return align(ours, _outlines(places, "golden", read, mappings), plugins, mapping, noise)

    noise = aligned_with(dumps.noise) if dumps.noise else None
    reference = aligned_with(dumps.reference).golden if dumps.reference else None
    rules = replace(rules, noise=noise.golden if noise else None, reference=reference)
    return AlignedDiagnosis(aligned_with(dumps.golden, noise), plugins, rules)


def _outlines(places: Places, run: str, read: Reader, mappings: Mappings | None) -> list[Outline]:
    ranks = sorted({place.rank for place in places})
    order = mappings.ranks.get(run, ranks) if mappings else ranks
    if sorted(order) != ranks:
        raise MsprobeError(
            f"The mapping's `layout` lists {order} for the {run} run, which has ranks {ranks}. Correct it."
        )
    return [
        Outline.of(rank, _one_by_one([place for place in places if place.rank == rank], run, read)) for rank in order
    ]


def _one_by_one(places: list[Location], run: str, read: Reader) -> Iterator[Dump]:
    for place in places:
        gc.collect(0)  # records refer to each other, and a worker does not collect by itself
        yield read(place, run)
