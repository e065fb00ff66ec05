"""The core's own features, offered through the hooks that any plugin uses. Each is imported only when asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msprobe_core.hookspecs import hookimpl

if TYPE_CHECKING:
    from msprobe_core.compare.comparators import Comparator
    from msprobe_core.record.collectors import Collector
    from msprobe_core.registry import ApiRegistry


@hookimpl
def msprobe_data_collectors() -> dict[str, type[Collector]]:
    from msprobe_core.record import tasks
    from msprobe_core.record.tracing.trace_session import Trace

    return {
        "statistics": tasks.StatisticsTask,
        "tensor": tasks.TensorTask,
        "structure": tasks.StructureTask,
        "overflow_check": tasks.OverflowCheckTask,
        "trace": Trace,
    }


@hookimpl
def msprobe_api_registries() -> list[ApiRegistry]:
    from msprobe_core.ops import aliases

    return [aliases.PYTORCH, aliases.MINDSPORE]


@hookimpl
def msprobe_comparators() -> list[Comparator]:
    from msprobe_core.compare import comparators

    return [comparators.SettingsComparator()]
