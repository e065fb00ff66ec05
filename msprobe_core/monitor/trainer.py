"""`TrainerMon`, the monitor's public class. A backend derives from it and names its framework."""

from __future__ import annotations

import atexit
import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from msprobe_core.errors import MsprobeError
from msprobe_core.monitor.access import Framework
from msprobe_core.monitor.alerts.history import create_rules
from msprobe_core.monitor.config import ConfigFile, MonitorConfig, known_ops
from msprobe_core.monitor.job import Groups, MonitoredJob
from msprobe_core.monitor.output.events import require_tensorboard
from msprobe_core.monitor.rules import Rule
from msprobe_core.monitor.sampling.samples import Sample
from msprobe_core.monitor.sampling.selection import Model
from msprobe_core.monitor.supervisor import Supervisor
from msprobe_core.plugins import Plugins
from msprobe_core.record.calls.module_tree import as_models

log = logging.getLogger("msprobe")

Metrics = dict[str, dict[str, Any]]
"""By tag, the value of each op, with `shape` and `dtype`."""


class Monitor:
    """Watches a training run as its configuration file says. A step ends with the optimizer's step.

    >>> TrainerMon("monitor.json").set_monitor(model, optimizer)

    `process_group` is the pipeline group. `params_have_main_grad` and `opt_ty` are accepted and not needed.
    """

    framework: str

    def __init__(
        self,
        config_file_path: str | os.PathLike[str],
        process_group: Any = None,
        params_have_main_grad: bool = True,
        opt_ty: str | None = None,
        *,
        plugins: Plugins | None = None,
    ) -> None:
        self._plugins = plugins or Plugins()
        self._framework: Framework = self._plugins.monitor_access(self.framework)
        self._hooks = self._plugins.hook_manager(self.framework)
        self._file = ConfigFile(config_file_path)
        self._config, self._rules = self._read()
        self._pipeline_group = process_group
        self._is_dynamic = os.environ.get("DYNAMIC_MONITOR", "").strip().lower() in ("true", "1")
        self._optimizer: Any = None
        self._job: MonitoredJob | None = None
        self._supervisor: Supervisor | None = None
        self._attached = ExitStack()
        self._pid = os.getpid()
        self._step = self._first_step = 0

    def set_monitor(
        self,
        model: Any,
        optimizer: Any = None,
        grad_acc_steps: Any = 1,
        tp_group: Any = None,
        dp_group: Any = None,
        start_iteration: int = 0,
    ) -> None:
        """Begin watching. `model` is a module, or a list of them for the virtual stages of a pipeline."""
        if isinstance(optimizer, int):  # release 1 of mindstudio-probe has `grad_acc_steps` before `optimizer`
            optimizer, grad_acc_steps = None if isinstance(grad_acc_steps, int) else grad_acc_steps, optimizer
        for name, value, least in (("grad_acc_steps", grad_acc_steps, 1), ("start_iteration", start_iteration, 0)):
            if not hasattr(value, "__index__") or value < least:
                raise MsprobeError(f"{name} must be a whole number from {least} up, not {value!r}.")
        stages = list(as_models(self._hooks, model).values())
        optimizer = self._optimizer if optimizer is None else optimizer
        access = self._framework.optimizer(optimizer, self._hooks)
        if access is None or not stages:
            raise MsprobeError(
                "set_monitor needs the model and the optimizer, whose step ends each monitored step."
                f" It got {type(model).__name__} and {type(optimizer).__name__}."
            )
        self.close()
        watched, groups = (
            Model(self._hooks, stages, self._config.squash_name),
            Groups(self._pipeline_group, tp_group, dp_group),
        )
        self._job = MonitoredJob(
            self._hooks, self._framework, watched, access, groups, self._config, int(start_iteration)
        )
        self._step = self._first_step = int(start_iteration)
        self._supervisor = (
            None if self._is_dynamic else Supervisor(self._job, self._config, self._rules, self._config.start_step)
        )
        if self._is_dynamic:  # or an earlier run would pass for this one, if it is never switched on
            self._job.write_manifest(self._config)
        self._attached.enter_context(access.steps(self._before_update, self._after_update))
        atexit.register(self.close)
        if self._supervisor is not None:
            self._supervisor.begin_step(self._step)

    monitor_gnorm_with_ad = set_monitor

    def set_wrapped_optimizer(self, optimizer: Any) -> None:
        """Name the optimizer ahead of a `set_monitor` that does not."""
        self._optimizer = optimizer

    def reload_xy(self, xy_distribution: bool = False) -> None:
        """Switch the sampling of activations on or off."""
        self._config.xy_distribution = xy_distribution
        if self._supervisor is not None:
            self._supervisor.watch_activations(xy_distribution)

    def generate_xy_metrics(self) -> tuple[Metrics, Metrics]:
        """The activations and their gradients: of the present step once it has any, else of the last recorded one."""
        return self._metrics(("actv",), ("actv_grad",))

    def generate_wgrad_metrics(self, post_grad_dict: Any = None) -> tuple[Metrics, Metrics]:
        """The reduced and the unreduced gradients: of the present step once it has any, else of the last recorded."""
        if self._supervisor is not None and (self._supervisor.sampler.rows or not self._supervisor.latest):
            self._supervisor.sampler.guarded(self._supervisor.weights.take_gradients)
        return self._metrics(("post_grad",), ("acc_grad", "pre_grad"))

    def adhoc_check(
        self,
        target_tensor: Any,
        module_name: str,
        tensor_name: str,
        rank_list: Sequence[int] | None = None,
        ops_list: Iterable[str] | None = None,
    ) -> None:
        """Add a tensor to this step's table `other`, on the listed ranks, with `ops_list` beside the usual ops."""
        if self._supervisor is not None and self._job is not None and (not rank_list or self._job.rank in rank_list):
            sampler, name = self._supervisor.sampler, f"{module_name}.{tensor_name}"
            ops = known_ops([*self._supervisor.config.ops, *(ops_list or ())])
            sampler.guarded(lambda: sampler.keep([sampler.take("adhoc", 0, name, target_tensor, ops=ops)]))

    def close(self) -> None:
        """Remove every hook. The end of the program does this too."""
        atexit.unregister(self.close)
        if self._job is not None and self._pid == os.getpid():
            self._attached.close()
            if self._supervisor is not None:
                self._supervisor.close(self._step)
            if self._step == self._first_step:
                log.warning(
                    "msprobe: nothing was monitored, since the optimizer made no step outside a compiled graph."
                )
            elif self._supervisor is not None and not self._supervisor.recorded:
                log.warning("msprobe: nothing was monitored: the run ended at step %d. See `start_step`.", self._step)
            self._job = None

    def _read(self) -> tuple[MonitorConfig, list[tuple[str, Rule]]]:
        config = self._file.read()
        if config.format == "tensorboard":
            require_tensorboard()
        return config, create_rules(config.alert.rules, self._plugins.alert_rules())

    def _before_update(self) -> None:
        if self._supervisor is not None:
            self._supervisor.before_update()

    def _after_update(self) -> None:
        self._step += 1
        if self._supervisor is not None:
            self._supervisor.end_step(self._step - 1)
        if self._is_dynamic and self._job is not None:
            self._follow_edits(self._job)
        if self._supervisor is not None:
            self._supervisor.begin_step(self._step)

    def _follow_edits(self, job: MonitoredJob) -> None:
        if self._supervisor is not None and self._supervisor.is_finished:
            self._switch(None)
            with job.writing(), suppress(MsprobeError):
                self._file.switch_off()
        if self._file.changed():
            try:
                config, rules = self._read()
            except MsprobeError as error:
                log.warning("msprobe: keeping the earlier configuration. %s", error)
            else:
                self._switch(Supervisor(job, config, rules, self._step) if config.dynamic_on else None)

    def _switch(self, supervisor: Supervisor | None) -> None:
        if self._supervisor is not None:
            self._supervisor.close(self._step)
        self._supervisor = supervisor

    def _metrics(self, first: tuple[str, ...], second: tuple[str, ...]) -> tuple[Metrics, Metrics]:
        if self._supervisor is None:
            return {}, {}
        rows = [row for row in self._supervisor.rows_so_far() if row.kind in first + second] or self._supervisor.latest
        return _by_tag(rows, first, self._hooks.rank()), _by_tag(rows, second, self._hooks.rank())


def _by_tag(rows: list[Sample], kinds: tuple[str, ...], rank: int) -> Metrics:
    return {row.tag(rank): {**row.values, "shape": row.shape, "dtype": row.dtype} for row in rows if row.kind in kinds}
