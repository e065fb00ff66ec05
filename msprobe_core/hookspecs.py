"""Every extension point. A plugin is a module, named by an entry point of the group `msprobe`.

A hook hands over objects, which msprobe then calls directly; it may be called again. A plugin module must not import
its framework: `msprobe compare` loads every plugin and no framework.

Each stage defines the objects that it takes, and this module lies below all stages. So a docstring names their class.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import pluggy

from msprobe_core.registry import ApiRegistry

hookspec = pluggy.HookspecMarker("msprobe")
hookimpl = pluggy.HookimplMarker("msprobe")


@dataclass(frozen=True)
class Backend:
    """A framework that can be recorded."""

    framework: str
    """Its name in dumps, such as `pytorch`."""
    package: str
    """The package whose import shows that a script uses it, such as `torch`."""
    create: Callable[[], Any] | None = None
    """Imports the framework and returns a new `record.backend.HookManager`. None if it only builds dumps."""
    device_trial: Callable[[str], Any] | None = None
    """For `msprobe doctor --device`: takes a device or `auto`, and returns a `workflow.device_check.DeviceTrial`."""
    watch: Callable[[Any], AbstractContextManager[Any]] | None = None
    """For `msprobe run`, in place of `create`: entered with a `record.automatic.reported.ReportedSteps`."""
    runner: Callable[[Any], Any] | None = None
    """For `compare_models`: takes any object, and returns an `experiment.runner.Runner` for one of its models."""
    monitor: Callable[[], Any] | None = None
    """Returns what the training monitor needs besides the hook manager: a `monitor.access.Framework`."""
    is_imitated: Callable[[], bool] = lambda: False
    """Whether the imported `package` is really another framework under its name, which has a backend of its own."""
    serves_another: Callable[[], bool] = lambda: False
    """Whether the program uses it through another framework, so that its ops alone begin no step."""
    libraries: tuple[str, ...] = ()
    """Further modules that `watch` patches, with `ReportedSteps.after_import`."""
    removes_dropout: bool = False
    """Whether `watch` heeds `ReportedSteps.keeps_dropout`."""

    def is_imported(self) -> bool:
        return self.package in sys.modules and not self.is_imitated()


@hookspec
def msprobe_hook_managers() -> Iterable[Backend]:
    """Offer backends. Each observes the calls of one framework, or builds dumps of them.

    Called when a debugger or monitor is created, and by `compare_models`, `msprobe run` and `msprobe doctor`.
    """
    raise NotImplementedError


@hookspec
def msprobe_data_collectors() -> Mapping[str, type]:
    """Offer subclasses of `record.collectors.Collector` by task name. Each decides what its task keeps of each call.

    Called when a configuration is read. An installed plugin may replace a built-in task.
    """
    raise NotImplementedError


@hookspec
def msprobe_api_registries() -> Iterable[ApiRegistry]:
    """Offer what is known of a framework's calls: their canonical names, and how to run them again.

    Called for each dump that is compared, shown or checked. All registries of one framework apply together.
    """
    raise NotImplementedError


@hookspec
def msprobe_comparators() -> Iterable[object]:
    """Offer `compare.comparators.Comparator`s, which are applied to each pair of calls.

    Called once for each step and rank that is compared. Every comparator's objections count.
    """
    raise NotImplementedError


@hookspec
def msprobe_metric_columns() -> Mapping[str, Callable[[Any, Any], object]]:
    """Offer more columns for the table of saved tensors, by title. Each takes the target's and the golden NumPy array.

    Called once for each step and rank that is compared. A column has no part in the verdict; a comparator has.
    """
    raise NotImplementedError


@hookspec
def msprobe_alert_rules() -> Mapping[str, Callable[..., object]]:
    """Offer `monitor.rules.Rule`s for the monitor, by `rule_name`. Each is created with its `args` as keywords.

    Called when a monitor's configuration is read. An installed plugin may replace a built-in rule.
    """
    raise NotImplementedError
