"""`compare_models`: one call on two models."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from msprobe_core.compare.verdict import Verdict
from msprobe_core.errors import MsprobeError
from msprobe_core.experiment.conclusion import conclude
from msprobe_core.experiment.crash import explaining_a_crash
from msprobe_core.experiment.models import Frameworks
from msprobe_core.experiment.programs import Program
from msprobe_core.experiment.state.interrupts import deferring_interrupts
from msprobe_core.experiment.trial import Trial
from msprobe_core.experiment.weights import WeightMapping, transfer
from msprobe_core.io.settings import choose
from msprobe_core.plugins import Plugins
from msprobe_core.workflow import Comparison, carry_out
from msprobe_core.workflow.request import PathLike, Request

Function = Callable[..., Any]
PerModel = Function | tuple[Function | None, Function | None] | None

_INFERENCE_ONLY = "a model was built in inference mode and can have no gradients, so only the forward pass was compared"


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
) -> Comparison:
    """Run two models on the same inputs, and name each module of the target that is wrong on the golden inputs.

    `inputs` is a tuple of positional arguments or a dict of keywords. Tensors and NumPy arrays are converted for each
    model, floating ones to its dtype. Dropout is off meanwhile, and the models are left as they were.

    `copy_weights` first gives the target the golden weights, which it keeps; it may be a mapping, as for
    `msprobe.copy_weights`. `out` is a folder for the report and the tables. `loss(output)` gives the scalar to
    differentiate, and `call(model, *args, **kwargs)` makes the call; either may be a pair, for the target and the
    golden model. `level="L0"` records no ops, which is faster and gives fewer reasons.

    Bad input raises `MsprobeError`.
    """
    level = choose(level, ("L0", "mix"), "level")
    frameworks = Frameworks()
    models = frameworks.model(target, "target"), frameworks.model(golden, "golden")
    given = frameworks.inputs(inputs)
    options = zip(models, _per_model(call, "call"), _per_model(loss, "loss"))
    programs = [Program(model, given, call, loss) for model, call, loss in options]
    has_graph = all(model.experiments.can_differentiate(weight) for model in models for weight in model.parameters())
    notes = [_INFERENCE_ONLY] if gradients and not has_graph else []
    gradients = bool(gradients) and has_graph

    def compare() -> Comparison:
        sources = {}
        if isinstance(copy_weights, Mapping) or copy_weights:
            runs = tuple(program.run for program in programs)
            mapping = copy_weights if isinstance(copy_weights, Mapping | str | os.PathLike) else {}
            sources = transfer(*models, frameworks.plugins, runs, mapping).modules
            programs[0].weights_changed()
        return _compare(programs, frameworks.plugins, out, level, gradients, notes, sources)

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
    out: PathLike | None,
    level: str,
    gradients: bool,
    notes: list[str],
    sources: Mapping[str, set[str]],
) -> Comparison:
    with ExitStack() as on_failure:
        folder = Path(tempfile.mkdtemp(prefix="msprobe-"))
        on_failure.callback(shutil.rmtree, folder, ignore_errors=True)
        with explaining_a_crash(programs[0], programs[1], folder, level):
            trial = Trial(programs[0], programs[1], plugins, folder, level, gradients, sources)
        output = None if out is None else Path(out)
        request = Request(target=folder / "target", golden=folder / "golden", output=output, workers=1)
        request = replace(request, unpaired_layers=trial.fused_or_split)
        result = carry_out(replace(request, amend=partial(conclude, trial, notes)))
        trial.remove_tensors()
        result = replace(result, _request=replace(request, amend=partial(_same, result.details)))
        weakref.finalize(result, on_failure.pop_all().close)  # `rows` reads the dumps again
    return result


def _same(verdict: Verdict, _: Verdict) -> Verdict:
    """For comparing the dumps again, without the models."""
    return msgspec.structs.replace(verdict, notes=verdict.remarks())


def _per_model(option: PerModel, name: str) -> tuple[Function | None, ...]:
    functions = tuple(option) if isinstance(option, tuple | list) else (option, option)
    if len(functions) != 2 or not all(function is None or callable(function) for function in functions):
        raise MsprobeError(
            f"`{name}` must be a function, or two: the target's and the golden one. It is {option!r:.80}."
        )
    return functions
