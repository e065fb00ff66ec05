"""The state of one rank that does not depend on the configuration: its model, process groups and output folder."""

import hashlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from msprobe_core.io.atomic import write_file
from msprobe_core.io.cells import printable
from msprobe_core.monitor.access import Framework, OptimizerAccess
from msprobe_core.monitor.alerts.anomalies import ANOMALY_FILE, Anomaly, append_anomalies
from msprobe_core.monitor.alerts.replicas import ReplicaLog, digest
from msprobe_core.monitor.config import MonitorConfig
from msprobe_core.monitor.output.appending import set_aside
from msprobe_core.monitor.output.folders import (
    ANOMALY_FOLDER,
    MANIFEST,
    Manifest,
    RankFolder,
    Watched,
    find_folders,
    new_folder,
)
from msprobe_core.monitor.sampling.samples import Sampler
from msprobe_core.monitor.sampling.selection import Model, ModelPart
from msprobe_core.numerics.summary import Summary
from msprobe_core.record.backend import HookManager, count_ranks

log = logging.getLogger("msprobe")

# These variables distinguish launches that run at the same time.
_LAUNCH = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "MS_SCHED_HOST", "MS_SCHED_PORT")


@dataclass(frozen=True)
class Groups:
    """The framework's process groups, as far as the user gave them."""

    pipeline: Any = None
    tensor: Any = None
    data: Any = None


class MonitoredJob:
    def __init__(
        self,
        hooks: HookManager,
        framework: Framework,
        model: Model,
        access: OptimizerAccess,
        groups: Groups,
        config: MonitorConfig,
        start_iteration: int,
    ) -> None:
        self.hooks, self.framework, self.model, self.access = hooks, framework, model, access
        self.rank = hooks.rank()
        self.root = Path(os.environ.get("MONITOR_OUTPUT_DIR") or "monitor_output").expanduser().absolute()
        self.initial = self._initial_weights()
        self._world = world = count_ranks(hooks)
        self._watched = Watched(start_iteration=start_iteration)
        pipeline, self._tensor_group, self._data_group = (
            [self.rank] if group is None else framework.ranks(group)
            for group in (groups.pipeline, groups.tensor, groups.data)
        )
        self._manifest = Manifest(
            started=time.time(),
            job=_hashed([world, config.module_ranks, *map(os.environ.get, _LAUNCH)]),
            pp_stage=pipeline.index(self.rank),
            group_mates=pipeline,
            watched=self._watched,
        )
        self.folder = self._choose_folder(config.append_output)
        self.replicas = self._replica_log(groups.data) if world > 1 else None
        self._has_shared_anomalies = False
        self._cannot_write = False

    def is_duplicate(self, parameter: Any) -> bool:
        """Whether the first rank of a group that the user named has the same reduced gradient."""
        if self.rank != self._tensor_group[0] and not getattr(parameter, "tensor_model_parallel", True):
            return True
        return self.rank != self._data_group[0] and self.access.is_replicated(parameter)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Log the first failure to write, and let training go on."""
        try:
            yield
        except OSError as error:
            if not self._cannot_write:
                self._cannot_write = True
                self.note_loss(f"a file could not be written ({error.strerror or error})")
                log.warning("msprobe: cannot write to %s (%s). Training goes on.", self.root, error.strerror or error)

    def note_step(self, step: int, checked_finite: bool, skipped: bool) -> None:
        watched = self._watched
        if not watched.steps:
            watched.first_step = step
        watched.last_step = step
        watched.steps += 1
        watched.checked_finite += int(checked_finite)
        watched.skipped += int(skipped)

    def note_loss(self, loss: str) -> None:
        if loss not in self._watched.losses:
            self._watched.losses.append(loss)

    def write_manifest(self, config: MonitorConfig) -> None:
        """The first time, this also renames an earlier run's anomalies."""
        self._manifest.rules = [choice.rule_name for choice in config.alert.rules]
        ranks = {*range(self._world), self.rank}
        self._watched.ranks = sorted(ranks.intersection(config.module_ranks or ranks))
        with self.writing():
            if config.format != "api":
                write_file(self.folder / MANIFEST, msgspec.json.encode(self._manifest))
            if config.alert.dump and not self._has_shared_anomalies:
                self._shared_anomalies().parent.mkdir(parents=True, exist_ok=True)
                set_aside(self._shared_anomalies())
                self._has_shared_anomalies = True

    def anomaly(self, step: int, micro: int, stage: int, call_id: int, tag: str, message: str) -> Anomaly:
        return Anomaly(
            rank=self.rank,
            step=step,
            micro_step=micro,
            pp_stage=self._manifest.pp_stage,
            vpp_stage=stage,
            call_id=call_id,
            tag_name=tag,
            message=message,
            group_mates=self._manifest.group_mates,
        )

    def report(self, anomalies: Sequence[Anomaly], config: MonitorConfig) -> None:
        """Log the first of a step's anomalies, and write them all."""
        if anomalies:
            first, others = anomalies[0], f" {len(anomalies) - 1} more follow." if len(anomalies) > 1 else ""
            log.warning("msprobe: step %d, rank %d: %s%s", first.step, first.rank, printable(first.message), others)
            wanted = {self.folder / ANOMALY_FILE: config.format != "api", self._shared_anomalies(): config.alert.dump}
            for path in filter(wanted.get, wanted):
                with self.writing():
                    append_anomalies(path, anomalies)

    def _shared_anomalies(self) -> Path:
        return self.root / ANOMALY_FOLDER / f"rank{self.rank}" / ANOMALY_FILE

    def _initial_weights(self) -> dict[ModelPart, Summary | None]:
        sampler = Sampler(self.hooks, self.framework, (), 0)
        sampler.guard.active = True
        samples = {
            part: sampler.guarded(lambda part: sampler.take("", 0, "", self.access.master(part.value)), part)
            for part in self.model.slots
        }
        sampler.guarded(sampler.resolve, list(filter(None, samples.values())))
        return {part: sample and sample.summary for part, sample in samples.items()}

    def _choose_folder(self, times: Sequence[str]) -> Path:
        if times:
            for folder in find_folders(self.root, *times):
                if folder.rank == self.rank:
                    return folder.path
            log.warning("msprobe: %s has no folder of this rank in `append_output`, so a new one is made.", self.root)
        return new_folder(self.root, self.rank)

    def _replica_log(self, data_group: Any) -> ReplicaLog | None:
        """Where no group is known, the replicas are the ranks that begin with all the same weights."""
        group = self.framework.replica_group(self.model.stages[0]) if data_group is None else data_group
        identity: list[Any] = [(part.path, digest(summary)) for part, summary in self.initial.items()]
        if group is not None:
            identity = self.framework.ranks(group)
        elif not any(self.initial.values()):
            return None
        folder = RankFolder(self.folder, self.rank, ())
        return ReplicaLog(folder, _hashed([self._manifest.job, identity]), self._manifest.started)


def _hashed(items: list[Any]) -> str:
    return hashlib.sha256(repr(items).encode()).hexdigest()[:16]
