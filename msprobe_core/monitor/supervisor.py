"""`TrainerMon` under one configuration: it writes each sampled step, and runs the alerts and checks on it."""

import json
import logging
from collections.abc import Iterable
from typing import Any

from msprobe_core.io.atomic import write_file
from msprobe_core.io.cells import as_text, printable, text_cell
from msprobe_core.io.tables import format_rows
from msprobe_core.monitor.alerts.anomalies import Anomaly
from msprobe_core.monitor.alerts.finite import FiniteCheck, describe_nonfinite
from msprobe_core.monitor.alerts.history import Alerts
from msprobe_core.monitor.alerts.parameter_checks import ParameterFinding, Progress, Ties
from msprobe_core.monitor.config import MonitorConfig
from msprobe_core.monitor.job import MonitoredJob
from msprobe_core.monitor.output.appending import append
from msprobe_core.monitor.output.events import TensorBoardWriter
from msprobe_core.monitor.output.tables import CsvWriter
from msprobe_core.monitor.rules import Rule
from msprobe_core.monitor.sampling.samples import Sample, Sampler
from msprobe_core.monitor.sampling.weights import SampledWeights
from msprobe_core.monitor.schedule import Schedule

log = logging.getLogger("msprobe")


class Supervisor(Schedule):
    def __init__(
        self, job: MonitoredJob, config: MonitorConfig, rules: list[tuple[str, Rule]], first_step: int
    ) -> None:
        sampler = Sampler(job.hooks, job.framework, config.ops, config.eps)
        self._replicas = job.replicas if "replicas" in config.checks and config.format != "api" else None
        weights = SampledWeights(sampler, job.model, config, job.access, job.is_duplicate, bool(self._replicas))
        super().__init__(sampler, job.model, weights, config, first_step)
        self.latest: list[Sample] = []
        """The rows of the last recorded step."""
        self._job = job
        self._alerts = Alerts(rules, job.rank)
        self._progress = Progress(config.checks, {part: job.initial[part] for part in self.weights.parts})
        masks = {(part.stage, part.name) for part, summary in job.initial.items() if summary and summary.neginf}
        self._finite = FiniteCheck(masks) if "finite" in config.checks else None
        self._has_scaler = False
        self._ties = Ties(self.sampler, job.model) if "ties" in config.checks else None
        self._writer: CsvWriter | TensorBoardWriter | None = None
        if config.format == "csv":
            self._writer = CsvWriter(job.folder, config.step_count_per_record, config.ndigits)
        elif config.format == "tensorboard":
            self._writer = TensorBoardWriter(job.folder, job.rank)
        self._last_micro = 0
        if self._is_on_this_rank() or job.folder.is_dir():
            job.write_manifest(config)
        if self._is_on_this_rank():
            job.model.report_unmatched(config.targets, "targets", weights_count=True)
            if config.recording_l2_features:
                for hook, names in config.l2_targets.items():
                    job.model.report_unmatched(names, hook, weights_count=False)

    def before_update(self) -> None:
        self._has_scaler = self._job.access.has_loss_scaler()
        super().before_update()

    def end_step(self, step: int) -> None:
        super().end_step(step)
        if self.sampler.guard.active:
            self.sampler.guarded(self.weights.after_update)
            self.sampler.guarded(self._publish, step)
            self._write_manifest()
            self.sampler.rows = {}
            if self.config.print_struct:
                self._write_structure()
            if self.config.print_struct or self._communication.only_lists:
                log.warning("msprobe: ending the program, as `print_struct` or `cc_log_only` asks.")
                raise SystemExit(0)

    def close(self, step: int) -> None:
        """`step` is the one that has begun, and that no step of the optimizer will end."""
        unfinished = self.sampler.guarded(self._from_unfinished, step) or []
        self.detach()
        self._job.report(unfinished + self._from_findings(self._progress.unsettled()), self.config)
        if self._job.folder.is_dir():
            self._write_manifest()

    def _write_manifest(self) -> None:
        for loss in self.sampler.losses.values():
            self._job.note_loss(loss)
        self._job.write_manifest(self.config)

    def _publish(self, step: int) -> None:
        job, sampler = self._job, self.sampler
        self.latest = rows = list(sampler.rows.values())
        steps = list(self.weights.steps.values())
        evidence = [sample for weight in steps for sample in weight.samples() if not sample.ops]
        sampler.resolve(rows + evidence + (self._ties.take() if self._ties else []))
        with job.writing():
            if self._writer is not None:
                self._writer.write(step, rows)
                self._write_stacks()
        if self._activations.only_evaluated:
            sampler.warn_once("eval", "the model ran only in evaluation mode, in which activations are not recorded.")
        self._last_micro = max((row.micro or 0 for row in rows), default=0)
        findings = [*(self._ties.check(step) if self._ties else ()), *self._progress.check(step, steps)]
        hits = dict(sampler.guarded(lambda: list(self._alerts.check(step, rows))) or [])
        if self._finite is not None:
            for sample in self._finite.check(rows + evidence, self._has_scaler):
                hits.setdefault(sample, describe_nonfinite(sample))
        job.report(self._from_samples(step, hits) + self._from_findings(findings), self.config)
        if any(sample.summary is not None or sample.derived for sample in rows + evidence):
            job.note_step(step, self._finite is not None, self._finite is not None and self._finite.was_skipped)
        if self._replicas is not None:
            with job.writing():
                self._replicas.write(step, [weight for weight in steps if job.access.is_replicated(weight.part.value)])
                for found in self._replicas.disagreements():
                    message = f"step {found.step}: {printable(found.message)} See `msprobe monitor {job.root}`."
                    sampler.warn_once("replicas", message)

    def _from_unfinished(self, step: int) -> list[Anomaly]:
        if self._finite is None:
            return []
        rows = self.rows_so_far()
        self._last_micro = max((row.micro or 0 for row in rows), default=0)
        return self._from_samples(step, {row: describe_nonfinite(row) for row in self._finite.check_unfinished(rows)})

    def _from_samples(self, step: int, messages: dict[Sample, str]) -> list[Anomaly]:
        hits = sorted(messages.items(), key=lambda hit: hit[0].call_id)
        return [
            self._job.anomaly(
                step,
                self._last_micro if sample.micro is None else sample.micro,
                sample.stage,
                sample.call_id,
                sample.tag(self._job.rank),
                message,
            )
            for sample, message in hits
        ]

    def _from_findings(self, findings: Iterable[ParameterFinding]) -> list[Anomaly]:
        """Their call ids place them after every sample of their step."""
        job = self._job
        return [
            job.anomaly(
                step, self._last_micro, part.stage, call_id, f"{part.stage}:{part.name}/rank{job.rank}/{kind}", message
            )
            for call_id, (kind, part, step, message) in enumerate(findings, self.sampler.calls)
        ]

    def _write_stacks(self) -> None:
        if stacks := self._activations.stacks:
            lines = format_rows((text_cell(name), as_text(stack)) for name, stack in stacks.items())
            append(self._job.folder / "stack_info.csv", lines.encode(errors="replace"), b"module_name,stack_info\n")
            stacks.clear()

    def _write_structure(self) -> None:
        structure: dict[str, dict[str, Any]] = {}
        for row in self.latest:
            if row.kind in ("actv", "actv_grad"):
                module, _, slot = row.name.rpartition(".")
                form = None if row.shape is None else f"size={tuple(row.shape)}, dtype={row.dtype}"
                structure.setdefault(f"{row.stage}:{module}", {})[slot + row.kind.removeprefix("actv")] = form
        path = self._job.root / "module_struct" / f"rank{self._job.rank}" / "module_struct.json"
        with self._job.writing():
            write_file(path, json.dumps(structure, indent=2))
            log.warning("msprobe: the model's modules are listed in %s.", path)
