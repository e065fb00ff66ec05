"""Complete the verdict on an isolated run with what only further runs of the models can tell."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from msprobe_core.account import Doubt
from msprobe_core.compare.combine.isolation import REARRANGED
from msprobe_core.compare.combine.outcomes import BEYOND_BOUND
from msprobe_core.compare.verdict import Cause, Result, Verdict
from msprobe_core.experiment.compiled import CallSaver, Departure, Replay, departures
from msprobe_core.experiment.programs import Hidden, unhidden
from msprobe_core.experiment.trial import Trial
from msprobe_core.record.backend import HookManager
from msprobe_core.record.calls.module_tree import ModuleTree
from msprobe_core.record.isolation.golden import GRADIENT
from msprobe_core.workflow import carry_out
from msprobe_core.workflow.request import Request

_UNRELATED = 0.5
_NO_OUTPUTS = Doubt(
    "unpaired_output", "no output of the target fits one of the golden model", "make both return the same, with `call=`"
)


def conclude(trial: Trial, verdict: Verdict) -> Verdict:
    """The results become those of a plain run, since an isolated run ends in the golden ones."""
    verdict.results = trial.results()
    for part in verdict.parts:
        part.results = verdict.results
        part.differs |= any(result.error for result in verdict.results.values())
        part.largest_error = max((one.error for kind, one in part.results.items() if kind != "gradients"), default=0.0)
    notes = _set_aside_harmless(trial, verdict)
    if not trial.outputs:
        verdict.doubts.insert(0, _NO_OUTPUTS)
    elif verdict.causes:
        notes.append(_try_mending(trial, verdict))
    elif _beyond(verdict.results):
        notes += _diagnose_plain_run(trial, verdict)
    if sum(cause.rule == "weight" and cause.output_error > _UNRELATED for cause in verdict.causes) > 1:
        notes.insert(0, "the models have different weights: `copy_weights=True` gives the target the golden ones")
    notes += _check_compiled(trial, verdict)
    verdict.notes[:0] = [*notes, "dropout was turned off in both models for the comparison"]
    return verdict


def _set_aside_harmless(trial: Trial, verdict: Verdict) -> list[str]:
    """Of two unlike modules, an output that is far off while float32 results agree is another quantity."""
    if trial.rounding.is_coarse or not trial.outputs or _beyond(verdict.results):
        return []
    far = (one for one in verdict.causes if one.rule == "own_error" and one.output_error > REARRANGED)
    harmless = [one for one in far if one.phase == "forward" and one.record != one.golden_record]
    verdict.causes = [cause for cause in verdict.causes if cause not in harmless]
    return [f"in {cause.module or 'the model'}, with no effect on the results: {cause.message}" for cause in harmless]


def _try_mending(trial: Trial, verdict: Verdict) -> str:
    remaining = _beyond(trial.results(frozenset(cause.module for cause in verdict.causes)))
    verdict.complete = not remaining
    outcome = "the results are within rounding, so the list is whole"
    if remaining:
        outcome = f"{remaining}, so there is another cause: mend these and compare again"
    return f"with the golden outputs in place of these causes, {outcome}"


def _diagnose_plain_run(trial: Trial, verdict: Verdict) -> list[str]:
    """Each module is right alone and the whole is not, as when one writes to a tensor that another holds."""
    plain = carry_out(Request(target=trial.record_plain_run(), golden=trial.folder / "golden", workers=1))
    if plain.causes:
        verdict.causes = plain.causes
        return ["no module is wrong on the golden inputs, so these causes are from a plain run"]
    # The comparison knows where gradients jump, and how far that may take them.
    judged = {kind: one for kind, one in verdict.results.items() if kind != "gradients" or plain.verdict != "close"}
    if remaining := _beyond(judged):
        message = f"no module is wrong on the golden inputs, yet {remaining}"
        verdict.doubts.insert(0, Doubt(BEYOND_BOUND, message, "layers() shows where the error grows"))
        return []
    verdict.results |= {kind: one for kind, one in plain.details.results.items() if kind == "gradients"}
    return []


def _check_compiled(trial: Trial, verdict: Verdict) -> list[str]:
    model, notes = trial.target.model, []
    tree = ModuleTree(model.hooks)
    tree.add(model.module)
    with model.experiments.uncompiled(model.module) as compiled:
        for module, compiler in compiled:
            saver = CallSaver(tree, compiler, {id(module)})
            trial.target.run(partial(_saving, model.hooks, saver))
            for saved in saver.saved.values():
                with model.experiments.without_dropout(), model.naming_failures("That was in its compiled form."):
                    replay = Replay(model, *saved, trial.precision, trial.target.has_gradients)
                    found, error = departures(replay, compiler)
                verdict.causes += [_compiler_cause(trial, one) for one in found]
                if found:
                    verdict.complete = None
                for part in verdict.parts:
                    part.differs |= bool(error)
                    part.largest_error = max(part.largest_error, error)
                notes = ["the target ran eagerly, and its compiled form was then compared with its eager form"]
    return notes


@contextmanager
def _saving(hooks: HookManager, saver: CallSaver) -> Iterator[Hidden]:
    with hooks.observe(saver, apis=False):
        yield unhidden


def _compiler_cause(trial: Trial, departure: Departure) -> Cause:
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
        message=f"when it is compiled, {subject} departs from its eager form, and the {stage} brings that about",
        rule="compiler",
        evidence={"error": error, "bound": bound, "stage": stage},
        confirmed=True,
    )


def _beyond(results: dict[str, Result]) -> str:
    """What is said of the first result that rounding does not explain; empty if there is none."""
    subjects = {"loss": "the loss differs", "outputs": "the outputs differ", "gradients": "a gradient differs"}
    return next(
        (
            f"{subjects[kind]} by {one.error:.1e}, where rounding explains {one.bound:.1e}"
            for kind, one in results.items()
            if one.error > one.bound
        ),
        "",
    )
