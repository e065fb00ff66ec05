"""`compare_models`: one call on two models."""

import inspect
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from msprobe_core.errors import MsprobeError
from msprobe_core.experiment.conclusion import conclude
from msprobe_core.experiment.costs.planning import Planner
from msprobe_core.experiment.crash import explaining_a_crash
from msprobe_core.experiment.generation import compare_generation
from msprobe_core.experiment.inputs import Inputs
from msprobe_core.experiment.models import Frameworks, LiveModel
from msprobe_core.experiment.programs import Function, PerModel, Program, per_model
from msprobe_core.experiment.runner import Runner
from msprobe_core.experiment.runner_trial import RunnerTrial
from msprobe_core.experiment.state.interrupts import deferring_interrupts
from msprobe_core.experiment.temporary_dumps import record_and_compare
from msprobe_core.experiment.trial import Trial
from msprobe_core.experiment.weights import WeightMapping, transfer
from msprobe_core.io.settings import choose
from msprobe_core.plugins import Plugins
from msprobe_core.workflow import Comparison
from msprobe_core.workflow.request import PathLike, Request

_INFERENCE_ONLY = "a model was built in inference mode and can have no gradients, so only the forward pass was compared"
_NO_BACKWARD = "a model gives no gradients, so only the forward pass was compared"


def compare_models(
    target: Any,
    golden: Any,
    inputs: Any,
    *,
    copy_weights: bool | WeightMapping = False,
    out: PathLike | None = None,
    loss: PerModel = None,
    call: PerModel = None,
    gradients: bool = True,
    level: str = "mix",
    max_error: float | None = None,
) -> Comparison:
    """Run two models on the same inputs, and name each module of the target that is wrong on the golden inputs.

    Either model may be a `torch.export` program, a plain function, a `Runner`, or what a backend has one for.

    `inputs` is a tuple of positional arguments or a dict of keywords. Tensors and NumPy arrays are converted for each
    model, floating ones to its dtype. Dropout is off meanwhile, and the models are left as they were.

    `copy_weights` first gives the target the golden weights, which it keeps; it may be a mapping, as for
    `msprobe.copy_weights`. `out` is a folder for the report and the tables. `loss(output)` gives the scalar to
    differentiate, and `call(model, *args, **kwargs)` makes the call; either may be a pair, for the target and the
    golden model. `level="L0"` records no ops, which is faster and gives fewer reasons. `max_error` is as for
    `msprobe.compare`.

    With `call=(generate, score)`, one call decodes and the other passes the text whole. The forward passes and the
    log-probabilities are then compared token by token.

    Bad input raises `MsprobeError`.
    """
    level = choose(level, ("L0", "mix"), "level")
    output = None if out is None else Path(out)
    names = _name_of(target), _name_of(golden)
    wanted = Request(target=Path(), golden=Path(), output=output, max_error=max_error, workers=1, names=names)
    frameworks = Frameworks()
    given = frameworks.inputs(inputs)
    calls = per_model(call, "call")
    options = zip((target, golden), ("target", "golden"), calls, per_model(loss, "loss"))
    sides = [_side(frameworks, given, *option) for option in options]
    programs = [side for side in sides if isinstance(side, Program)]
    runners = [side for side in sides if isinstance(side, Runner)]
    if runners and loss is not None:
        raise MsprobeError(
            "Only models of PyTorch and MindSpore take a `loss`. Leave it out, or have `call` return it."
        )
    models = [program.model for program in programs]
    notes = []
    if gradients and not all(runner.has_gradients for runner in runners):
        notes.append(_NO_BACKWARD)
    elif gradients and not all(map(_can_differentiate, models)):
        notes.append(_INFERENCE_ONLY)
    gradients = bool(gradients) and not notes

    def record_runners(folder: Path, request: Request) -> Request:
        trial = RunnerTrial(sides, given, frameworks.plugins, folder, level, gradients)
        return replace(request, amend=partial(trial.conclude, notes))

    def compare() -> Comparison:
        sources = {}
        if isinstance(copy_weights, Mapping) or copy_weights:
            mapping = copy_weights if isinstance(copy_weights, Mapping | str | os.PathLike) else {}
            sources = transfer(sides, given, frameworks.plugins, mapping).modules
            if isinstance(sides[0], Program):
                sides[0].weights_changed()
        if runners:
            return record_and_compare(record_runners, wanted)
        if calls[0] is not calls[1] and (comparison := compare_generation(programs, wanted)) is not None:
            return comparison
        planner = Planner((models[0].module, models[1].module), calls, given, sources)
        return _compare(programs, frameworks.plugins, wanted, level, gradients, notes, planner)

    with deferring_interrupts() as interrupts, ExitStack() as undo:
        for program in programs:
            undo.enter_context(program.model.experiments.preserving(program.model.module))
            undo.callback(program.restore)  # each pass does so too, unless an exception strikes just then
            if gradients:
                undo.enter_context(program.model.experiments.tracking())
        return interrupts.allowing(compare)


def _compare(
    programs: list[Program],
    plugins: Plugins,
    wanted: Request,
    level: str,
    gradients: bool,
    notes: list[str],
    planner: Planner,
) -> Comparison:
    def record(folder: Path, request: Request) -> Request:
        with explaining_a_crash(programs[0], programs[1], folder, level):
            trial = Trial(programs[0], programs[1], plugins, folder, level, gradients, planner.sources)
        request = replace(request, unpaired_layers=trial.fused_or_split, more_layers=trial.layers())
        return replace(request, amend=partial(conclude, trial, notes))

    return record_and_compare(record, wanted, planner)


def _name_of(model: Any) -> str:
    """That of its file, its function or its class."""
    if isinstance(model, str | os.PathLike):
        return Path(model).name
    return model.__name__ if inspect.isroutine(model) else type(model).__name__


def _side(
    frameworks: Frameworks, inputs: Inputs, model: Any, role: str, call: Function | None, loss: Function | None
) -> Program | Runner:
    model = frameworks.as_module(model)
    runner = frameworks.runner(model) or frameworks.function(model, inputs)
    if runner is None:
        return Program(frameworks.model(model, role), inputs, call, loss)
    if call is not None:
        runner.use_call(call)
    return runner


def _can_differentiate(model: LiveModel) -> bool:
    return all(map(model.experiments.can_differentiate, model.parameters()))
