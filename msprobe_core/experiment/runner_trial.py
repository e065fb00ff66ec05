"""An experiment in which one model or both are `Runner`s. The diagnosis is that of their plain runs."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path

from msprobe_core.account import Doubt
from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.combine.findings import MAY_HIDE
from msprobe_core.compare.combine.outcomes import BEYOND_BOUND
from msprobe_core.compare.pair.run import Side
from msprobe_core.compare.pair.vocabulary import Vocabulary
from msprobe_core.compare.predict.precision import Rounding
from msprobe_core.compare.predict.rounding import result_bound
from msprobe_core.compare.verdict import Cause, Verdict
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Call, Dump
from msprobe_core.errors import MsprobeError
from msprobe_core.experiment import passes
from msprobe_core.experiment.inputs import Inputs
from msprobe_core.experiment.outputs_only import judge_by_outputs, output_cause
from msprobe_core.experiment.programs import PassResults, Program
from msprobe_core.experiment.quantised import quantised_sizes, with_weights
from msprobe_core.experiment.results.checks import Check, bounded, note_checks, worst_results
from msprobe_core.experiment.results.forward import ForwardResults
from msprobe_core.experiment.results.leaves import LeafFinder
from msprobe_core.experiment.results.padding import OutputPadding
from msprobe_core.experiment.results.seeds import Arrays
from msprobe_core.experiment.runner import ModuleOutput, Runner, naming_failures
from msprobe_core.experiment.stand_ins import STILL_HIDES, StandInBuilder, StandIns
from msprobe_core.numerics.dtypes import Array, numpy_dtype
from msprobe_core.plugins import Plugins
from msprobe_core.record.building.arrays import ArrayHooks
from msprobe_core.record.building.builder import DumpBuilder
from msprobe_core.record.config import load_config

_ROLES = ("target", "golden")


class RunnerTrial:
    """Making one records both models, into `target` and `golden` in the folder."""

    def __init__(
        self,
        models: list[Program | Runner],
        inputs: Inputs,
        plugins: Plugins,
        folder: Path,
        level: str,
        gradients: bool,
    ) -> None:
        self._models, self._inputs, self._folder, self._level = dict(zip(_ROLES, models)), inputs, folder, level
        self._plugins = plugins
        self._results: dict[str, PassResults] = {}
        self._padding = OutputPadding(inputs)
        with ExitStack() as building:
            builders = {}
            for role, model in self._models.items():
                if isinstance(model, Runner):
                    builders[role] = building.enter_context(self._builder(model, role))
                    self._results[role] = self._run(model, role, {}, builders[role])
                else:
                    model.has_gradients = gradients
                    self._results[role] = model.survey()
            self._forward = ForwardResults(self._results["target"], self._results["golden"])
            seeds = dict(zip(_ROLES, map(self._padding.seeds, self._forward.seeds())))
            for role, builder in builders.items():
                if gradients:
                    self._differentiate(role, seeds[role], builder)
        self._dumps = {role: self._read(role) for role in builders}
        has_ops = all(dump.holds("inner_ops") for dump in self._dumps.values())
        sizes = quantised_sizes(self._dumps.values())
        collector = with_weights(sizes) if sizes else passes.BoundaryTensors
        for role, model in self._models.items():
            if isinstance(model, Program):
                model.seeds = seeds[role]
                own_level = level if has_ops else "L0"
                self._dumps[role] = passes.record(model, folder / role, own_level, collector).dump
        dumps = (self._dumps[role] for role in _ROLES)
        self._rounding = Rounding.of(
            *(Side(dump, Vocabulary(plugins.api_registries(dump.framework))) for dump in dumps)
        )

    def conclude(self, remarks: list[str], verdict: Verdict) -> Verdict:
        """What the models returned is compared too, since a runner may have left it out of its dump."""
        left_out = [doubt for doubt in self._forward.doubts if self._is_left_out_by_export(doubt)]
        verdict.doubts[:0] = [doubt for doubt in self._forward.doubts if doubt not in left_out]
        remarks = [
            *(f"{doubt.message}, which the export lacks, so that was not compared" for doubt in left_out),
            *remarks,
        ]
        if verdict.quantised:
            remarks += self._look_behind_quantisation(verdict)
        checks = self._forward.checks(self._results["target"], self._rounding)
        for part in verdict.parts:
            part.differs |= any(check.error for check in checks)
            note_checks(part, checks, self._forward.differences)
        hidden = judge_by_outputs([self._dumps[role] for role in _ROLES], checks, verdict)
        if not hidden:  # the diagnosis has a note for padded positions that differ
            real = self._padding.as_in_golden(self._results["target"], self._results["golden"], self._forward.outputs)
            checks = self._forward.checks(real, self._rounding)
        differences = [*self._forward.differences, *map(str, self._beyond(checks, verdict, bool(hidden)))]
        if hidden:
            bound = result_bound(self._rounding.roundoff)
            verdict.results = verdict.results or worst_results(check._replace(bound=bound) for check in checks)
            verdict.causes = verdict.causes or [output_cause(self._dumps["target"], own) for own in differences[:1]]
        else:
            verdict.doubts += [
                Doubt(BEYOND_BOUND, own, "have the runner add the call that gives it") for own in differences
            ]
        verdict.notes[:0] = [*self._try_replacing(verdict), *hidden, *self._forward.notes, *remarks]
        return verdict

    def _look_behind_quantisation(self, verdict: Verdict) -> list[str]:
        """Add the causes that its noise hides. Returns notes on where it may still hide one."""
        verdict.notes = [note for note in verdict.notes if note != MAY_HIDE]
        diagnosis = Diagnosis(self._dumps["target"], self._dumps["golden"], self._plugins)
        for which, (role, runner) in enumerate(self._models.items()):
            if not (isinstance(runner, Runner) and runner.can_replace):
                continue
            stand_ins = StandIns(diagnosis, which)
            if stand_ins.outputs:
                with self._builder(runner, "stand_ins", stand_ins.paths) as builder:
                    self._run(runner, role, stand_ins.outputs, builder)
                return stand_ins.conclude(self._read("stand_ins"), self._plugins, verdict)
        return [] if verdict.causes else [STILL_HIDES]

    def _is_left_out_by_export(self, doubt: Doubt) -> bool:
        """Whether it is about outputs of an original whose export was not asked for them."""
        are_chosen = [self._dumps[role].holds("chosen_outputs") for role in _ROLES]
        original = "the golden model" if are_chosen[0] else "the target"
        is_of_original = doubt.reason == "unpaired_output" and doubt.message.startswith(f"only {original} ")
        return are_chosen[0] != are_chosen[1] and is_of_original

    def _try_replacing(self, verdict: Verdict) -> list[str]:
        """Run the target with the golden outputs in place of those of the causes' modules."""
        runner = self._models["target"]
        found = [self._golden_outputs(cause) for cause in verdict.causes]
        if not (isinstance(runner, Runner) and runner.can_replace and found and all(found)):
            return []
        replacements = {output: values for outputs in found for output, values in outputs.items()}
        with self._builder(runner, "replaced") as builder:
            results = self._run(runner, "target", replacements, builder)
        remaining = self._beyond(self._forward.checks(results, self._rounding), verdict)
        verdict.complete = not remaining
        outcome = "the outputs are within rounding" + (" and quantisation" if verdict.quantised else "")
        if remaining:
            outcome = f"{remaining[0]}, so there is another cause: fix these and compare again"
        return [f"with the golden outputs in place of these causes, {outcome}"]

    def _golden_outputs(self, cause: Cause) -> dict[ModuleOutput, Array]:
        """For all calls of the cause's module. Empty unless the golden module has an array for each of its outputs."""
        ours = _module_calls(self._dumps["target"], cause.record)
        theirs = _module_calls(self._dumps["golden"], cause.golden_record)
        if cause.phase != "forward" or not ours or not ours[0].module or len(ours) != len(theirs):
            return {}
        found = {}
        for number, (call, golden) in enumerate(zip(ours, theirs)):
            unused = golden.tensors("output")
            for place, leaf in enumerate(call.tensors("output")):
                partner = next((other for other in unused if other.shape == leaf.shape), None)
                values = None if partner is None else self._dumps["golden"].values(partner)
                if partner is None or values is None:
                    return {}
                unused.remove(partner)
                found[ModuleOutput(call.module, number, place)] = values.astype(numpy_dtype(leaf.dtype))
        return found

    def _beyond(self, checks: list[Check], verdict: Verdict, is_hidden: bool = False) -> list[Check]:
        """The diagnosis knows how far rounding carries through the whole model, if it could see inside."""
        carried = max((result.bound for kind, result in verdict.results.items() if kind != "gradients"), default=0.0)
        if is_hidden:
            carried = max(carried, result_bound(self._rounding.roundoff))
        return [
            check for check in bounded(checks, self._rounding, {}) if check.is_beyond and not check.error <= carried
        ]

    def _builder(self, runner: Runner, name: str, stand_ins: Collection[str] = ()) -> DumpBuilder:
        collector = passes.BoundaryTensors
        options = {"dump_path": self._folder / name, "level": self._level}
        config = load_config(None, options, {"statistics": collector.Options})
        builder = StandInBuilder(config, runner.framework, rank=0, collector=collector)
        builder.paths = stand_ins
        return builder

    def _run(
        self, runner: Runner, role: str, replacements: Mapping[ModuleOutput, Array], builder: DumpBuilder
    ) -> PassResults:
        args, kwargs = self._inputs.filled({key: given.values.copy() for key, given in self._inputs.tensors.items()})
        with naming_failures(role, "Check that `inputs` are what it takes."):
            output = runner.run(kwargs or args, replacements, builder)
        finder = LeafFinder(ArrayHooks(runner.framework, {}))
        finder.add_output(output)
        return PassResults(finder.read())

    def _differentiate(self, role: str, seeds: Arrays, builder: DumpBuilder) -> None:
        runner = self._models[role]
        assert isinstance(runner, Runner)
        gradients: list[Array | None] = []
        for path, leaf in self._results[role].outputs.items():
            if leaf.is_tensor and leaf.values is not None:
                gradients.append(seeds[path].astype(leaf.values.dtype) if path in seeds else None)
        with naming_failures(role, "That was in the backward pass, which `gradients=False` leaves out."):
            runner.differentiate(gradients, builder)

    def _read(self, role: str) -> Dump:
        if not (self._folder / role).exists():
            raise MsprobeError(
                f"The runner of the {role} model added no call. Have `run` add at least the model's own."
            )
        return read_dump(find_dumps(self._folder / role)[0].path)


def _module_calls(dump: Dump, record: str | None) -> list[Call]:
    """The forward calls of the module in which a record lies."""
    paths = [call.module for call in dump.calls if call.name == record]
    return [call for call in dump.calls if call.kind == "module" and not call.is_backward and call.module in paths]
