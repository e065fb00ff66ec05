"""Complete the verdict on an isolated run with what only further runs of the models can tell."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from msprobe_core.account import Doubt
from msprobe_core.compare.combine.changes import ISOLATED
from msprobe_core.compare.combine.isolation import REARRANGED
from msprobe_core.compare.combine.outcomes import BEYOND_BOUND
from msprobe_core.compare.verdict import Cause, Verdict
from msprobe_core.experiment.attention import name_attention_faults
from msprobe_core.experiment.compiled import CallSaver, Replay, StageDeparture, departures
from msprobe_core.experiment.outputs_only import judge_by_outputs, output_cause
from msprobe_core.experiment.programs import Hidden, unhidden
from msprobe_core.experiment.results.checks import Check, note_checks, worst_beyond, worst_results
from msprobe_core.experiment.trial import Trial
from msprobe_core.io.phrases import first_of
from msprobe_core.record.backend import HookManager
from msprobe_core.record.calls.module_tree import ModuleTree
from msprobe_core.record.isolation.golden import GRADIENT
from msprobe_core.workflow import carry_out
from msprobe_core.workflow.request import Request

_UNRELATED = 0.5
_OF_SETUP = ("setting", "weight")  # rules that do not rest on the values of one pass
_FOLLOWING_GAIN = 3.0  # a result that the dumps lack may be this much farther off than those that they have
_MOST_NAMED = 3
_MENDED = "with the golden outputs in place of these causes"
_OF_VALUES = ("own_error", "shape")
_MOST_SHAPES = 3  # of a compiled module's inputs: a prompt, a single token and one more


def conclude(trial: Trial, remarks: list[str], verdict: Verdict) -> Verdict:
    """The results become those of a plain run, since an isolated run ends in the golden ones."""
    checks = trial.checks()
    verdict.results = worst_results(checks)
    for part in verdict.parts:
        part.results = verdict.results
        if part.unmeasured == ISOLATED:
            part.unmeasured = "some weights have no counterpart" if trial.unpaired_weights else ""
        note_checks(part, checks, trial.forward.differences)
        part.differs |= any(check.error for check in checks)
        part.largest_error = max(
            (result.error for kind, result in part.results.items() if kind != "gradients"), default=0.0
        )
    verdict.doubts = trial.forward.doubts + [doubt for doubt in verdict.doubts if not _is_of_cache(trial, doubt)]
    notes = _judge_results(trial, checks, verdict) if _check_repeated(trial, verdict) else []
    if sum(cause.rule == "weight" and cause.output_error > _UNRELATED for cause in verdict.causes) > 1:
        notes.insert(0, "the models have different weights: `copy_weights=True` gives the target the golden ones")
    notes += judge_by_outputs([side.dump for side in trial.sides], checks, verdict)
    if echoes := name_attention_faults(trial, verdict):
        verdict.complete, notes = None, [note for note in notes if not note.startswith(_MENDED)]
        notes.append(f"the wrong mask or table reaches {first_of(echoes, _MOST_NAMED)}: fix it and compare again")
    notes += _check_compiled(trial, verdict)
    if trial.unpaired_weights and not verdict.causes:
        names = ", ".join(trial.unpaired_weights[:_MOST_NAMED])
        notes.append(f"weights such as {names} have no counterpart in the other model, and so no gradient to compare")
    notes += [*trial.forward.notes, *trial.notes, *remarks, "dropout was turned off in both models for the comparison"]
    verdict.notes[:0] = notes
    return verdict


def _is_of_cache(trial: Trial, doubt: Doubt) -> bool:
    """A dump does not say which of its outputs lie in a cache; the models' own outputs do."""
    return doubt.reason == "unpaired_result" and any(f".{path}," in doubt.message for path in trial.forward.lone_cache)


def _check_repeated(trial: Trial, verdict: Verdict) -> bool:
    """Whether the golden model repeats its outputs. If not, no error that was measured against them is a cause."""
    paths = trial.unrepeated_outputs()
    for role, path in zip(("target", "golden"), paths):
        if path is not None:
            message = f"the {role} model gives another {path} each time that it runs from the same state"
            remedy = "look for a global, a closure's variable or an iterator that it changes, and reset that in `call=`"
            verdict.doubts.insert(0, Doubt("not_repeatable", message, remedy))
    if paths[1] is not None:
        verdict.causes = [cause for cause in verdict.causes if cause.rule in _OF_SETUP]
    return paths[1] is None


def _judge_results(trial: Trial, checks: list[Check], verdict: Verdict) -> list[str]:
    differences = trial.forward.differences + _unseen_differences(trial, checks)
    is_beyond = worst_beyond(checks) is not None
    notes = [] if is_beyond or differences or trial.grids else _set_aside_harmless(trial, verdict)
    if differences and not any(cause.phase == "forward" for cause in verdict.causes):
        # Outputs that differ are given different gradients, so the root's backward pass shows nothing of its own.
        inner = [cause for cause in verdict.causes if cause.module]
        verdict.causes = inner + [output_cause(trial.dump, difference) for difference in differences[:_MOST_NAMED]]
    elif trial.forward.differences:
        notes += trial.forward.differences[:_MOST_NAMED]
    elif trial.grids and not is_beyond and (trial.grids.has_steps or not verdict.causes):
        mended = [] if trial.grids.has_steps else trial.checks_after_mending(frozenset())
        notes += _diagnose_plain_run(trial, mended, verdict) if worst_beyond(mended) else []
    elif verdict.causes and trial.forward.outputs and not (trial.grids and trial.grids.has_steps):
        notes.append(_try_mending(trial, verdict))
    elif is_beyond and not verdict.causes:
        notes += _diagnose_plain_run(trial, checks, verdict)
    return notes


def _unseen_differences(trial: Trial, checks: list[Check]) -> list[str]:
    """Of the results that lie on no module's boundary, if all others agree and so cannot have led to them."""
    beyond = [check for check in checks if check.kind != "gradients" and check.is_beyond]
    if any(trial.is_on_boundary(check) for check in beyond):
        return []
    # In half precision an index may be one of a tie.
    certain = (check for check in beyond if not (check.is_discrete and trial.rounding.is_coarse))
    return [str(check) for check in certain if check.error > _FOLLOWING_GAIN * check.bound]


def _set_aside_harmless(trial: Trial, verdict: Verdict) -> list[str]:
    """Of two unlike modules, an output that is far off while float32 results agree is another quantity."""
    if trial.rounding.is_coarse or not trial.forward.outputs or trial.forward.doubts:
        return []
    far = (cause for cause in verdict.causes if cause.rule in _OF_VALUES and cause.output_error > REARRANGED)
    harmless = [cause for cause in far if cause.phase == "forward" and cause.record != cause.golden_record]
    verdict.causes = [cause for cause in verdict.causes if cause not in harmless]
    return [f"in {cause.module or 'the model'}, with no effect on the results: {cause.message}" for cause in harmless]


def _try_mending(trial: Trial, verdict: Verdict) -> str:
    remaining = worst_beyond(trial.checks_after_mending(frozenset(cause.module for cause in verdict.causes)))
    blamed = {cause.module for cause in verdict.causes if cause.phase == "forward"}
    if remaining is not None and remaining.kind == "gradients" and trial.leaks_gradients(blamed):
        return f"{_MENDED}, the outputs are within rounding"
    if remaining is not None and "" in blamed:
        return "the root's own code cannot be replaced, so a further cause may show once it is fixed"
    verdict.complete = remaining is None
    outcome = "the results are within rounding, so no other cause lies outside these modules"
    if remaining is not None:
        outcome = f"{remaining}, so there is another cause: fix these and compare again"
    return f"{_MENDED}{' and of the quantised layers' if trial.grids else ''}, {outcome}"


def _diagnose_plain_run(trial: Trial, checks: list[Check], verdict: Verdict) -> list[str]:
    """Each module is right alone and the whole is not, as when one writes to a tensor that another holds."""
    runs = trial.record_plain_run(), trial.folder / "golden"
    plain = carry_out(Request(target=runs[0], golden=runs[1], unpaired_layers=trial.fused_or_split, workers=1))
    if plain.causes:
        verdict.causes = plain.causes
        return ["no module is wrong on the golden inputs, so these causes are from a plain run"]
    if plain.verdict == "close" and "gradients" in plain.details.results:
        # The comparison knows where gradients jump, and how far that may take them.
        explained = _FOLLOWING_GAIN * max((check.error for check in checks if check.is_recorded), default=0.0)
        checks = [check for check in checks if check.kind != "gradients" or check.error > explained]
    if (remaining := worst_beyond(checks)) is not None:
        message = f"no module is wrong on the golden inputs, yet {remaining}"
        verdict.doubts.insert(0, Doubt(BEYOND_BOUND, message, "layers() shows where the error grows"))
    else:
        verdict.results["gradients"] = plain.details.results["gradients"]
    return []


def _check_compiled(trial: Trial, verdict: Verdict) -> list[str]:
    model, notes = trial.target.model, []
    tree = ModuleTree(model.hooks)
    tree.add(model.module)
    with model.experiments.uncompiled(model.module) as compiled:
        savers = [(CallSaver(tree, compiler, {id(module)}, _MOST_SHAPES), compiler) for module, compiler in compiled]
    for saver, compiler in savers:
        trial.target.execute(partial(_saving, model.hooks, saver))
        for saved in saver.saved.values():
            with model.experiments.uncompiled(model.module), model.naming_failures("That was in its compiled form."):
                replay = Replay(model, *saved, trial.precision, trial.target.has_gradients)
                found, error = departures(replay, compiler)
            blamed = {cause.module for cause in verdict.causes if cause.rule == "compiler"}
            verdict.causes += [_compiler_cause(trial, check) for check in found if check.place.path not in blamed]
            if found:
                verdict.complete = None
            for part in verdict.parts:
                part.differs |= bool(error)
                if found:
                    part.unmeasured = "the results are those of the eager model, from which the compiled one differs"
                part.largest_error = max(part.largest_error, error)
            notes = ["the target ran eagerly, and its compiled form was then compared with its eager form"]
    return notes


@contextmanager
def _saving(hooks: HookManager, saver: CallSaver) -> Iterator[Hidden]:
    with hooks.observe(saver, apis=False):
        yield unhidden


def _compiler_cause(trial: Trial, departure: StageDeparture) -> Cause:
    place, (path, error, bound), stage = departure
    record, is_gradient = f"{place.label}.forward.0", path.endswith(GRADIENT)
    subject = f"the gradient of its {path.removesuffix(GRADIENT)}" if is_gradient else "its output"
    return Cause(
        phase="backward" if is_gradient else "forward",
        module=place.path,
        record=record,
        golden_record=None,
        source=next((call.source for call in trial.dump.calls if call.name == record), ""),
        input_error=0.0,
        output_error=error,
        method="tensors",
        message=f"when it is compiled, {subject} differs from its eager form, and the {stage} causes that",
        rule="compiler",
        evidence={"error": error, "bound": bound, "stage": stage},
        confirmed=True,
    )
