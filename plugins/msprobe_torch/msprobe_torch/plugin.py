"""The entry point. It imports PyTorch only when something that needs it is asked for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msprobe_core.hookspecs import Backend, hookimpl
from msprobe_core.record.detection import is_mindtorch
from msprobe_core.registry import ApiRegistry

if TYPE_CHECKING:
    from msprobe_core.check.reference.operators import Operators
    from msprobe_core.record.backend import HookManager


def _create() -> HookManager:
    from msprobe_torch.hooks import TorchHooks

    return TorchHooks()


def _monitor() -> Any:
    from msprobe_torch.monitor.framework import TorchFramework

    return TorchFramework()


def _device_trial(device: str) -> Any:
    from msprobe_torch.accelerator.trial import TorchTrial

    return TorchTrial(device)


def _operators(device: str) -> Operators:
    from msprobe_torch.check.operators import TorchOperators

    return TorchOperators(device)


def _fused_ops() -> Mapping[str, Callable[..., Any]]:
    from msprobe_torch.check.fused import DEFINITIONS

    return DEFINITIONS


@hookimpl
def msprobe_hook_managers() -> list[Backend]:
    return [Backend("pytorch", "torch", _create, _device_trial, monitor=_monitor, is_imitated=is_mindtorch)]


@hookimpl
def msprobe_api_registries() -> list[ApiRegistry]:
    namesakes = {prefix: prefix for prefix in ("Torch", "Functional", "Tensor", "VF", "Aten")}
    return [
        ApiRegistry(("pytorch", "mindtorch"), references=_fused_ops, namesakes=namesakes),
        ApiRegistry(("pytorch",), operators=_operators, script=Path(__file__).parent / "check" / "torch.py.jinja"),
    ]
