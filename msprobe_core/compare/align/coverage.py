"""What two aligned runs leave unchecked. A doubt rules out an all-clear; a note does not."""

from collections.abc import Iterator
from typing import NamedTuple

from msprobe_core.account import Doubt
from msprobe_core.compare.align.choices.log_probs import LogProbs
from msprobe_core.compare.align.match.leftovers import have_parted
from msprobe_core.compare.align.match.sequences import TokenMap
from msprobe_core.compare.align.merge.merger import Merger
from msprobe_core.compare.align.structure.outline import is_output
from msprobe_core.compare.align.structure.run import Run
from msprobe_core.compare.align.whole_results import WholeResults
from msprobe_core.io.phrases import first_of

_SAME_DATA = "give both the same data"


def missing_work(merger: Merger) -> Iterator[Doubt]:
    """Doubts that would make the weights' gradients differ by themselves, so that those are not compared."""
    yield from _missing_tokens(merger.tokens)
    for run, other in (merger.runs, merger.runs[::-1]):
        if other.has_gradients and not run.has_gradients and not run.is_inference:
            message = f"the {run.name} run has no backward pass, so gradients are unchecked"
            yield Doubt("no_backward_pass", message, "record the same work in both")
    has_replicas = any(batch.replica for run in merger.runs for batch in run.batches)
    if has_replicas and all(run.has_gradients for run in merger.runs) and not all(run.updated for run in merger.runs):
        message = "the gradients were not seen after their reduction between ranks"
        yield Doubt("no_update", message, "record the optimizer's step too")


def _unchecked_updates(merger: Merger) -> Iterator[Doubt]:
    if not (all(run.has_gradients for run in merger.runs) and any(run.updated for run in merger.runs)):
        return
    for run in merger.runs:
        if idle := [outline.rank for outline in run.outlines if not outline.updates]:
            message = f"the {run.name} run makes no optimizer step on {_ranks(idle)}, so the update is unchecked"
            yield Doubt("no_update", message)
        if any(outline.updates_twice for outline in run.outlines):
            message = f"the {run.name} run updates its weights more than once in a step"
            yield Doubt("several_updates", message, "call step() after each update")


def unchecked_results(merger: Merger, whole: WholeResults) -> Iterator[Doubt]:
    yield from _unchecked_updates(merger)
    if names := list(dict.fromkeys(merger.unassembled)):
        yield Doubt("not_assembled", f"the pieces of {first_of(names, 3)} do not make up a weight that both runs have")
    # A wrong output, or wrong code after the model, would show in the weights' gradients.
    if has_weight_gradients(merger):
        return
    main = sorted(_outputs(merger), key=lambda output: output.is_loss)[:1]
    if not any(output.is_compared for output in main):
        message = f"the output of {merger.outermost.path or 'the model'} could not be assembled from its pieces"
        yield Doubt("not_assembled", message)
    yield from whole.doubts
    if not whole.has_proof:
        yield from _dropped_last_tokens(merger.tokens)


def unchecked_log_probs(merger: Merger, log_probs: LogProbs | None) -> Iterator[Doubt]:
    """A run that decodes reports log-probabilities, and the other computes something that cannot be held to them."""
    sides = merger.tokens.target, merger.tokens.golden
    if (log_probs is not None and len(log_probs.common)) or have_parted(sides[0].leftovers, sides[1].leftovers):
        return
    for run, side, other, other_side in zip(merger.runs, sides, merger.runs[::-1], sides[::-1]):
        reports = side.steps and any(choice.kind == "picked" for rank in run.outlines for choice in rank.choices)
        ends = [end for outline in other.outlines for end in outline.ends if end.piece.size > 1]
        if reports and ends and not other_side.steps:
            message = (
                f"the {other.name} run ends in the result of {ends[0].op} at {ends[0].source}, which could not be"
                f" matched with the log-probabilities of the {run.name} run"
            )
            yield Doubt("unpaired_result", message, "compute them with log_softmax, logsumexp or cross_entropy")


def _dropped_last_tokens(tokens: TokenMap) -> Iterator[Doubt]:
    """Only a run that decodes, with or without a cache, may lack them: it never feeds its last token."""
    sides = tokens.target, tokens.golden
    for name, side, other in zip(("target", "golden"), sides, reversed(sides)):
        if side.leftovers.last and not (other.steps or other.leftovers.repeated):
            message = f"only the {name} run has the last token of {side.leftovers.last.total():,} of the sequences"
            yield Doubt("other_tokens", message, _SAME_DATA)


class _Output(NamedTuple):
    is_loss: bool
    is_compared: bool


def _outputs(merger: Merger) -> list[_Output]:
    module = merger.outermost
    return [
        _Output(next(iter(pieces.values()))[0].size == 1, place in merger.builders[0].tensors[module])
        for place, pieces in module.tensors.items()
        if is_output(place)
    ]


def has_weight_gradients(merger: Merger) -> bool:
    return any(merged.place.startswith("gradients") for merged in merger.merged.values())


def notes(merger: Merger, whole: WholeResults, log_probs: LogProbs | None) -> Iterator[str]:
    if log_probs is not None and (result := log_probs.result) is not None:
        yield (
            f"the log-probabilities of {result.tokens:,} tokens differ by up to {result.error:.1e}: the importance"
            f" ratio is from {result.min_ratio:.4g} to {result.max_ratio:.4g},"
            f" and the KL divergence about {result.kl:.1e}"
        )
    elif log_probs is not None and len(log_probs.common) and merger.tokens.target.steps + merger.tokens.golden.steps:
        yield "a dump lacks each token's log-probability, so only the temperature, filter and labels were compared"
    tokens = merger.tokens
    ours, theirs = tokens.target.leftovers, tokens.golden.leftovers
    if have_parted(ours, theirs):
        yield f"the runs went on with other tokens, as sampling does: the common {tokens.count:,} were compared"
    if not has_weight_gradients(merger):
        yield from whole.notes
    if names := list(dict.fromkeys(merger.judged_by_outputs)):
        yield f"weights that are packed or padded in one run were judged by their layers' outputs: {first_of(names, 3)}"
    for run, other, left in zip(merger.runs, merger.runs[::-1], (ours, theirs)):
        if left.repeated:
            yield f"the {run.name} run passes {left.repeated:,} {tokens.unit}s again: each was compared once"
        if left.cached:
            count = sum(left.cached.values())
            yield f"the {other.name} run takes {count:,} tokens from its cache of prefixes: each was compared once"
        if run.is_inference and other.has_gradients:
            yield f"the {run.name} run is inference, so only the forward passes were compared"


def missing_ranks(run: Run) -> Iterator[Doubt]:
    recorded = {outline.rank for outline in run.outlines}
    size = run.files.environment.get("world_size")
    if missing := sorted(set(range(size if isinstance(size, int) else max(recorded) + 1)) - recorded):
        yield Doubt("missing_ranks", f"the {run.name} run lacks {_ranks(missing)}", "record and compare every rank")
    if idle := sorted(recorded - run.coordinates.keys()):
        yield Doubt("not_aligned", f"no batch of the {run.name} run could be followed to {_ranks(idle)}")


def _missing_tokens(tokens: TokenMap) -> Iterator[Doubt]:
    ours, theirs = tokens.target.leftovers, tokens.golden.leftovers
    ends = [left.padding + left.last for left in (ours, theirs)]
    # If each run ends in tokens of its own, the data differs, unless all are one padding token or a run decodes.
    are_others = all(ends) and len(ends[0] + ends[1]) > 1 and not (tokens.target.steps or tokens.golden.steps)
    if tokens.is_scrambled:
        yield Doubt("other_tokens", "the tokens of a sequence are in another order in each run", _SAME_DATA)
    for name, left, own in zip(("target", "golden"), (ours, theirs), ends):
        missing = left.missing
        if are_others and not missing:
            missing = own.total()
        if missing and not have_parted(ours, theirs):
            message = (
                f"only the {name} run has {missing:,} of its {tokens.unit}s, beside the {tokens.count:,} that were"
                " compared"
            )
            yield Doubt("other_tokens", message, _SAME_DATA)


def _ranks(ranks: list[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {first_of([str(rank) for rank in ranks], 3)}"
