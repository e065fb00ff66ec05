"""`TrainerMonitorV2`. The public class derives from it, and finds the framework."""

import logging
import os
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from msprobe_core.dump.run_folder import RunFolder
from msprobe_core.errors import MsprobeError
from msprobe_core.io.cells import text_cell
from msprobe_core.io.documents import read_document
from msprobe_core.io.settings import choose, parse_settings
from msprobe_core.io.tables import format_rows
from msprobe_core.monitor.access import Framework, OnGradient, StatefulAccess
from msprobe_core.monitor.config import CommunicationOptions, MonitorConfig
from msprobe_core.monitor.output.appending import append
from msprobe_core.monitor.sampling.samples import Sampler
from msprobe_core.monitor.sampling.selection import Model
from msprobe_core.monitor.sampling.weights import SampledWeights
from msprobe_core.monitor.schedule import Schedule
from msprobe_core.monitor.v2.config import ALL_OPS, FRAMEWORKS, Options, V2Config
from msprobe_core.monitor.v2.tables import FILES, KEYS, place_of
from msprobe_core.plugins import Plugins
from msprobe_core.record.calls.module_tree import as_models
from msprobe_core.record.own_folder import claim_folder

log = logging.getLogger("msprobe")


class _NoOptimizer(StatefulAccess):
    def accumulations(self, parameters: Sequence[Any], callback: OnGradient) -> AbstractContextManager[None]:
        return nullcontext()


class MonitorV2(ABC):
    """Call `start(model, optimizer)`, and `stop()` at the end. Without an optimizer, `step()` ends each step."""

    def __init__(self, config_path: str | os.PathLike[str], fr: str | None = None) -> None:
        self._config = parse_settings(read_document(Path(config_path)), V2Config, str(config_path))
        self._monitors = self._config.monitors.enabled()
        if not self._monitors:
            raise MsprobeError(f'{config_path} enables no monitor. Add "monitors": {{"module": {{"enabled": true}}}}.')
        plugins = Plugins()
        name = self._backend_for(choose(fr or self._config.framework, FRAMEWORKS, "fr"))
        self._framework: Framework = plugins.monitor_access(name)
        self._hooks = plugins.hook_manager(name)
        self._sampler = Sampler(self._hooks, self._framework, ALL_OPS, 0)
        self._root = Path(self._config.output_dir).expanduser().absolute()
        self._attached = ExitStack()
        self._folder: RunFolder | None = None
        self._is_manual = False
        self._step = 0

    @abstractmethod
    def _backend_for(self, name: str) -> str:
        """The framework that one of mindstudio-probe's names stands for."""

    def start(self, model: Any = None, optimizer: Any = None, **context: Any) -> None:
        """`context` may give `grad_acc_steps` or `micro_batch_number`."""
        self.stop()
        on, sampler, config = defaultdict(Options, self._monitors), self._sampler, self._config
        access = self._framework.optimizer(optimizer, self._hooks)
        needs_optimizer = sorted(self._monitors.keys() - {"module", "cc"})
        if access is None and (needs_optimizer or optimizer is not None):
            raise MsprobeError(f"start() needs the optimizer for {needs_optimizer}, not {type(optimizer).__name__}.")
        if model is None and self._monitors.keys() != {"cc"}:
            raise MsprobeError("start() needs the model.")
        self._access = access or _NoOptimizer(SimpleNamespace(state={}, param_groups=[]))
        watched = Model(self._hooks, [] if model is None else list(as_models(self._hooks, model).values()), False)
        self._has_stages = isinstance(model, list | tuple)
        gradients, words = on["weight_grad"], on["module"].targets
        counts = (context.get("grad_acc_steps"), context.get("micro_batch_number"), gradients.grad_acc_steps)
        self._micro_batches = next(filter(None, (*counts, gradients.micro_batch_number)), 1)
        targets = [part.path for part in watched.modules if any(word in f"{part.stage}:{part.path}" for word in words)]
        if words and not targets:
            log.warning("msprobe: `targets` %s match no module of the model.", words)
        of_weights = MonitorConfig(
            wg_distribution="weight_grad" in self._monitors,
            monitor_mbs_grad=gradients.monitor_mbs_grad,
            param_distribution="param" in self._monitors and on["param"].param_distribution,
            checks=[],
        )
        weights = SampledWeights(sampler, watched, of_weights, self._access, lambda _: False, False)
        calls = CommunicationOptions(
            "cc" in self._monitors, on["cc"].cc_codeline, on["cc"].cc_pre_hook, on["cc"].cc_log_only
        )
        steps = range(config.start_step, config.stop_step, config.step_interval)[: config.collect_times]
        of_calls = MonitorConfig(
            targets=targets,
            xy_distribution="module" in self._monitors and bool(targets or not words),
            cc_distribution=calls,
            module_ranks=config.rank,
            step_interval=steps.step,
            collect_times=len(steps) - bisect_left(steps, self._step),
        )
        self._schedule = Schedule(sampler, watched, weights, of_calls, steps.start)
        self._is_manual = access is None or not self._config.patch_optimizer_step
        if access is not None:
            self._attached.enter_context(access.steps(self._schedule.before_update, self._after_update))
        self._attached.callback(self._schedule.detach)
        self._schedule.begin_step(self._step)

    def step(self) -> None:
        """End the step, unless the optimizer's step does."""
        if self._is_manual:
            self._end_step()

    def stop(self) -> None:
        """Write what the present step has, and remove every hook."""
        self._sampler.guarded(self._write)
        self._is_manual = False
        self._attached.close()

    def _after_update(self) -> None:
        self._sampler.guarded(self._schedule.weights.after_update)
        if "optimizer" in self._monitors and self._monitors["optimizer"].mv_distribution:
            self._sampler.guarded(self._take_moments)
        if not self._is_manual:
            self._end_step()

    def _take_moments(self) -> None:
        for kind in ("exp_avg", "exp_avg_sq"):
            moments = ((part, self._access.state(part.value).get(kind)) for part in self._schedule.weights.parts)
            self._sampler.keep(self._sampler.take(kind, part.stage, part.name, moment) for part, moment in moments)

    def _end_step(self) -> None:
        self._sampler.guarded(self._write)
        self._schedule.end_step(self._step)
        self._step += 1
        self._schedule.begin_step(self._step)

    def _write(self) -> None:
        samples = sorted(self._schedule.rows_so_far(), key=lambda sample: sample.call_id)
        tables = defaultdict(list)
        for sample in (sample for sample in samples if sample.summary is not None):
            monitor, name, scope = place_of(sample)
            name = text_cell(f"{sample.stage}:{name}" if self._has_stages else name)
            micro = []
            if monitor == "weight_grad":
                micro = [self._micro_batches if sample.micro is None else sample.micro + 1]
            values = [float(sample.values[op]) for op in self._monitors[monitor].ops or ALL_OPS]
            tables[monitor].append([sample.stage, self._step, name, scope, *micro, *values])
        span = self._config.step_count_per_record
        first = self._step - (self._step - self._config.start_step) % span
        for monitor, rows in tables.items():
            self._folder = self._folder or claim_folder(self._root, self._hooks, FILES)
            path = self._folder.root / f"rank_{self._hooks.rank()}" / f"{monitor}_step{first}-{first + span - 1}.csv"
            keys = [*KEYS, "micro_step"] if monitor == "weight_grad" else KEYS
            header = [*keys, *(self._monitors[monitor].ops or ALL_OPS)]
            append(path, format_rows(rows).encode(), opening=format_rows([header]).encode())
