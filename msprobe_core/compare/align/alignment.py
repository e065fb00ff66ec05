"""Align two runs of different shape: infer how each is divided, and assemble each into one dump."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from msprobe_core.compare.align.layout import describe
from msprobe_core.compare.align.match.leftovers import have_parted
from msprobe_core.compare.align.match.modules import pair_modules
from msprobe_core.compare.align.match.regrouping import number_experts
from msprobe_core.compare.align.match.sequences import TokenMap, map_tokens
from msprobe_core.compare.align.merge.merged import MergedDump
from msprobe_core.compare.align.merge.merger import Merged, Merger
from msprobe_core.compare.align.merge.updates import merge_updates, merge_weight_gradients
from msprobe_core.compare.align.structure.outline import Outline, is_output
from msprobe_core.compare.align.structure.run import Run
from msprobe_core.compare.pair.pairing import Overrides
from msprobe_core.compare.pair.run import Side
from msprobe_core.compare.verdict import Layout
from msprobe_core.errors import CannotAlign
from msprobe_core.plugins import Plugins


@dataclass
class Alignment:
    target: MergedDump
    golden: MergedDump
    layout: Layout
    merger: Merger
    overrides: Overrides
    """The pairs that were assembled for each other."""
    doubts: list[str]
    """Why finding no cause would not be an all-clear."""
    notes: list[str]

    @property
    def is_needed(self) -> bool:
        """False if the runs turn out to be divided alike. What differs between them is then a fault."""
        tokens = self.merger.tokens
        ours, theirs = (replace(side, description="", ranks=[]) for side in (self.layout.target, self.layout.golden))
        is_rearranged = not tokens.is_identity or len(self.layout.target.ranks) > 1
        return (
            ours != theirs
            or have_parted(tokens.target.leftovers, tokens.golden.leftovers)
            or (is_rearranged and not self.doubts)
        )

    def merged_at(self, row: str) -> Merged | None:
        """What a row of the assembled target was made of."""
        leaves = (leaf for call in self.target.calls if row.startswith(call.name) for leaf in call.leaves)
        return next((self.merger.merged.get(leaf.origin) for leaf in leaves if leaf.row == row), None)


def align(
    ours: list[Outline], theirs: list[Outline], plugins: Plugins, mapping: Callable[[Side, Side], Overrides] | None
) -> Alignment:
    """Raises CannotAlign if the runs have no data in common, or a dump lacks what is needed."""
    target, golden = runs = Run("target", ours), Run("golden", theirs)
    experts = number_experts(target, golden), number_experts(golden, target)
    tokens = map_tokens(target, golden)
    if not tokens.count:
        raise CannotAlign("The runs have no input in common. Give both the same data")
    merger = Merger(target, golden, tokens, pair_modules(target, golden, plugins, mapping))
    merger.merge_passes()
    doubts = [doubt for run in runs for doubt in _missing_ranks(run)] + _missing_tokens(tokens)
    if not doubts:  # else the weights' gradients differ for that reason alone
        doubts += _merge_gradients(merger)
    doubts += _unassembled(merger)
    dumps = [
        builder.dump([problem for one in builder.run.outlines for problem in one.problems])
        for builder in merger.builders
    ]
    calls, other_calls = (builder.calls for builder in merger.builders)
    partners = {
        call: other_calls.get(merger.counterparts[module].module) if module in merger.counterparts else None
        for module, call in calls.items()
    }
    layout = describe(merger, experts)
    return Alignment(dumps[0], dumps[1], layout, merger, Overrides(partners, merger.rows), doubts, list(_notes(tokens)))


def _merge_gradients(merger: Merger) -> list[str]:
    target, golden = merger.runs
    if target.updated and golden.updated:
        merge_updates(merger)
        return [
            f"the {run.name} run updates its weights more than once in a step: call step() after each update"
            for run in merger.runs
            if any(outline.updates_twice for outline in run.outlines)
        ]
    if not (target.contributions and golden.contributions):
        return []
    if any(batch.replica for run in merger.runs for batch in run.batches):
        return ["the gradients were not seen after their reduction between ranks: record the optimizer's step too"]
    merge_weight_gradients(merger)
    return []


def _missing_ranks(run: Run) -> Iterator[str]:
    recorded = {outline.rank for outline in run.outlines}
    size = run.files.environment.get("world_size")
    if missing := sorted(set(range(size if isinstance(size, int) else max(recorded) + 1)) - recorded):
        yield f"the {run.name} run lacks {_ranks(missing)}: record and compare every rank"
    if idle := sorted(recorded - run.coordinates.keys()):
        yield f"no batch of the {run.name} run could be followed to {_ranks(idle)}"


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {_some([str(rank) for rank in ranks])}"


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def _missing_tokens(tokens: TokenMap) -> list[str]:
    ours, theirs = tokens.target.leftovers, tokens.golden.leftovers
    return [
        f"only the {name} run has {missing:,} of its {tokens.unit}s, beside the {tokens.count:,} that were"
        " compared: give both the same data"
        for name, left in (("target", ours), ("golden", theirs))
        if (missing := left.missing + min(ours.last, theirs.last)) and not have_parted(ours, theirs)
    ]


def _unassembled(merger: Merger) -> Iterator[str]:
    if names := list(dict.fromkeys(merger.unassembled)):
        yield f"the pieces of {_some(names)} do not make up a weight that both runs have"
    last = merger.outermost
    has_gradients = any(merged.place.startswith("gradients") for merged in merger.merged.values())
    if not has_gradients and not any(map(is_output, merger.builders[0].tensors[last])):
        yield f"the output of {last.path or 'the model'} could not be assembled from its pieces"


def _notes(tokens: TokenMap) -> Iterator[str]:
    ours, theirs = tokens.target.leftovers, tokens.golden.leftovers
    if have_parted(ours, theirs):
        yield f"the runs went on with other tokens, as sampling does: the common {tokens.count:,} were compared"
    for name, left in (("target", ours), ("golden", theirs)):
        if left.repeated:
            yield f"the {name} run passes {left.repeated:,} {tokens.unit}s again: each was compared once"
