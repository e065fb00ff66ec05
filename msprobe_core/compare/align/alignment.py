"""Align two runs of different shape: infer how each is divided, and assemble each into one dump."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from msprobe_core.account import Doubt
from msprobe_core.compare.align.choices.log_probs import LogProbs
from msprobe_core.compare.align.coverage import (
    has_weight_gradients,
    missing_ranks,
    missing_work,
    notes,
    unchecked_log_probs,
    unchecked_results,
)
from msprobe_core.compare.align.layout import describe
from msprobe_core.compare.align.match.leftovers import have_parted
from msprobe_core.compare.align.match.modules import layer_outputs, pair_modules
from msprobe_core.compare.align.match.regrouping import number_experts
from msprobe_core.compare.align.match.sequences import map_tokens
from msprobe_core.compare.align.merge.merged import MergedDump
from msprobe_core.compare.align.merge.merger import Merged, Merger
from msprobe_core.compare.align.merge.updates import merge_updates, merge_weight_gradients
from msprobe_core.compare.align.shapes import differ_in_axes
from msprobe_core.compare.align.structure.outline import Outline
from msprobe_core.compare.align.structure.run import Run
from msprobe_core.compare.align.whole_results import WholeResults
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
    doubts: list[Doubt]
    """Why finding no cause would not be an all-clear."""
    notes: list[str]
    magnitudes: dict[str, float]
    """Of the golden results that have no rows, such as a loss."""
    log_probs: LogProbs | None

    @property
    def is_needed(self) -> bool:
        """False if the runs turn out to be divided alike. What differs between them is then a fault."""
        tokens = self.merger.tokens
        ours, theirs = (replace(side, description="", ranks=[]) for side in (self.layout.target, self.layout.golden))
        is_rearranged = not tokens.is_identity or len(self.layout.target.ranks) > 1
        return (
            ours != theirs
            or differ_in_axes(*(run.batches[0].passes[0].data.tensor for run in self.merger.runs))
            or have_parted(tokens.target.leftovers, tokens.golden.leftovers)
            or (is_rearranged and not self.doubts)
        )

    def merged_at(self, row: str) -> Merged | None:
        """What a row of the assembled target was made of."""
        leaves = (leaf for call in self.target.calls if row.startswith(call.name) for leaf in call.leaves)
        return next((self.merger.merged.get(leaf.origin) for leaf in leaves if leaf.row == row), None)


def align(
    ours: list[Outline],
    theirs: list[Outline],
    plugins: Plugins,
    mapping: Callable[[Side, Side], Overrides] | None,
    noise: "Alignment | None" = None,
) -> Alignment:
    """Raises CannotAlign if the runs have no data in common, or a dump lacks what is needed."""
    target, golden = runs = Run("target", ours), Run("golden", theirs)
    experts = number_experts(target, golden), number_experts(golden, target)
    counterparts = pair_modules(target, golden, plugins, mapping)
    tokens = map_tokens(target, golden, layer_outputs(counterparts))
    absent = [doubt for run in runs for doubt in missing_ranks(run)]
    if not tokens.count:
        raise CannotAlign(str(absent[0]) if absent else "the runs have no input in common: give both the same data")
    merger = Merger(target, golden, tokens, counterparts)
    merger.merge_passes()
    # With ranks missing, the shards that they hold would be reported as a fault.
    if absent and not _are_whole_models(merger):
        raise CannotAlign(str(absent[0]))
    doubts = absent + list(missing_work(merger))
    if not doubts and target.updated and golden.updated:
        merge_updates(merger)
    elif not doubts and target.contributions and golden.contributions:
        merge_weight_gradients(merger)
    whole = WholeResults(merger, {} if noise is None else noise.magnitudes)
    log_probs = None if has_weight_gradients(merger) else LogProbs.of(merger)
    doubts += unchecked_results(merger, whole)
    doubts += unchecked_log_probs(merger, log_probs)
    dumps = [
        builder.dump(other, [problem for outline in builder.run.outlines for problem in outline.problems])
        for builder, other in zip(merger.builders, merger.builders[::-1])
    ]
    calls, other_calls = (builder.calls for builder in merger.builders)
    partners = {
        call: other_calls.get(merger.counterparts[module].module) if module in merger.counterparts else None
        for module, call in calls.items()
    }
    layout = describe(merger, experts)
    overrides = Overrides(partners, merger.rows)
    remarks = list(notes(merger, whole, log_probs))
    return Alignment(dumps[0], dumps[1], layout, merger, overrides, doubts, remarks, whole.magnitudes, log_probs)


def _are_whole_models(merger: Merger) -> bool:
    """Whether each rank that was recorded has all of every weight."""
    paired = {*merger.counterparts, *(other.module for other in merger.counterparts.values())}
    has_all = all(module in paired for run in merger.runs for module in run.walk() if module.weights)
    weights = (merged.pair for merged in merger.merged.values() if merged.place.startswith("parameters"))
    return (
        has_all and not merger.unassembled and all(len(side.versions[0]) == 1 for pair in weights for side in pair[:2])
    )
