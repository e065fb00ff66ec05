"""The entry point. It imports PyTorch only when a hook manager is asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msprobe_core.hookspecs import Backend, hookimpl

if TYPE_CHECKING:
    from msprobe_core.record.backend import HookManager


def _create() -> HookManager:
    from msprobe_torch.hooks import TorchHooks

    return TorchHooks()


@hookimpl
def msprobe_hook_managers() -> list[Backend]:
    return [Backend("pytorch", "torch", _create)]
