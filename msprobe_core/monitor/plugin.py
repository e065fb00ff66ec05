"""What the monitor offers through the hooks. Each part is imported only when asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from msprobe_core.hookspecs import hookimpl

if TYPE_CHECKING:
    from msprobe_core.monitor.rules import Rule
    from msprobe_core.record.collectors import Collector


@hookimpl
def msprobe_data_collectors() -> dict[str, type[Collector]]:
    from msprobe_core.monitor.grad_probe.task import GradProbe

    return {"grad_probe": GradProbe}


@hookimpl
def msprobe_alert_rules() -> dict[str, Callable[..., Rule]]:
    from msprobe_core.monitor import rules

    return {"AnomalyTurbulence": rules.AnomalyTurbulence, "AnomalyNan": rules.AnomalyNan}
