"""The hooks of the operator check."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msprobe_core.hookspecs import hookimpl

if TYPE_CHECKING:
    from msprobe_core.record.collectors import Collector


@hookimpl
def msprobe_data_collectors() -> dict[str, type[Collector]]:
    from msprobe_core.check.online.task import OnlineTensorTask
    from msprobe_core.check.perturbation.task import Perturbation

    return {"tensor": OnlineTensorTask, "free_benchmark": Perturbation}
