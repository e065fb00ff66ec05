"""Say in words and numbers how a run is divided."""

import numpy as np

from msprobe_core.compare.align.match.sequences import Arrangement, TokenMap
from msprobe_core.compare.align.match.streams import NONE
from msprobe_core.compare.align.merge.merger import Merger
from msprobe_core.compare.align.structure.run import Run
from msprobe_core.compare.verdict import Layout, RunLayout


def describe(merger: Merger, experts: tuple[int, int]) -> Layout:
    sides = [_run_layout(merger, which, experts[which]) for which in (0, 1)]
    ours, theirs = (side.description for side in sides)
    if ours == theirs and not merger.tokens.is_identity:
        ours += f", with its {merger.tokens.unit}s in other places"
    return Layout(description=f"{ours}, against {theirs}", target=sides[0], golden=sides[1])


def _run_layout(merger: Merger, which: int, experts: int) -> RunLayout:
    run, tokens = merger.runs[which], merger.tokens
    arrangement = (tokens.target, tokens.golden)[which]
    stages = run.batches[0].passes[-1].stage + 1
    replicas, group = (max(axis) + 1 for axis in zip(*run.coordinates.values()))
    pipeline = len(run.coordinates) // (replicas * group) or 1
    context = _context_parallel(run, arrangement, tokens)
    tensor = _tensor_parallel(merger, which)
    is_sharded = any(
        sections["parameters"][0].size < weight.pieces[0].size
        for module in run.walk()
        for weight in module.weights.values()
        if "parameters" in (sections := run.updated.get(weight.names[0], {})) and not module.parts
    )
    divides_tokens = merger.activations.divides_tokens[which]
    degrees = {
        "tensor parallel {} with sequence parallelism" if divides_tokens else "tensor parallel {}": tensor,
        "expert parallel {}": experts if tensor == 1 < group else 1,
        "{} ranks with the same data": group // max(tensor, experts),
        "context parallel {}": context,
        "fully sharded data parallel {}" if is_sharded else "data parallel {}": replicas // context,
        f"pipeline parallel {{}} with {stages} stages" if stages > pipeline else "pipeline parallel {}": pipeline,
    }
    parallel = " × ".join(name.format(degree) for name, degree in degrees.items() if degree > 1)
    if isinstance(size := run.files.environment.get("world_size"), int) and size > len(run.outlines):
        parallel = f"{len(run.outlines)} of {size} ranks{' as ' if parallel else ''}{parallel}"
    parallel = parallel or "one process"
    traits = _batching(run, arrangement)
    if any(module.parts for module in merger.runs[1 - which].walk()):
        traits.append("fused projections")
    if degrees["expert parallel {}"] < experts:
        traits.append(f"experts divided between {experts} of those ranks")
    return RunLayout(
        description=f"{parallel} ({', '.join(traits)})" if traits else parallel,
        ranks=[outline.rank for outline in run.outlines],
        tensor_parallel=tensor,
        expert_parallel=experts,
        context_parallel=context,
        data_parallel=replicas // context,
        pipeline_parallel=pipeline,
        batches=max(batch.time for batch in run.batches) + 1,
    )


def _tensor_parallel(merger: Merger, which: int) -> int:
    """The most shards that one replica has of a weight, as its module uses it, or of a packed weight's output."""
    run = merger.runs[which]
    most = 1
    for merged in merger.merged.values():
        shares = merged.pair[:2][which].versions[0]
        if merger.judged_by_outputs:
            most = max(most, len({share.column for share in shares}))
        if merged.place.startswith("parameters.") and merged.module is not None:
            most = max(most, len({run.coordinates[share.piece.rank].tensor for share in shares}))
    return most


def _context_parallel(run: Run, arrangement: Arrangement, tokens: TokenMap) -> int:
    replica = np.array([batch.replica for batch in run.batches])[arrangement.batch]
    return int(np.bincount(np.unique(np.stack([tokens.sequence, replica]), axis=1)[0]).max())


def _batching(run: Run, arrangement: Arrangement) -> list[str]:
    count = max(batch.time for batch in run.batches) + 1
    kind = "micro-batches" if run.has_gradients else "batches"
    if arrangement.follows_cache.any():
        traits = [f"{'decoding' if arrangement.steps else 'prefill'} in {count} calls"]
    else:
        traits = [f"{count} {kind}"] if count > 1 else []
    rows = [row for grid in arrangement.grids.values() for row in grid if (row != NONE).any()]
    padded = [row != NONE for row in rows if arrangement.is_padded[row[row != NONE]].any()]
    if any(not row[0] for row in padded):
        traits.append("padded on the left")
    if any(not row[-2:].any() for row in padded):
        traits.append("padded on the right")
    if arrangement.is_packed.any():
        traits.append("packed")
    return traits
