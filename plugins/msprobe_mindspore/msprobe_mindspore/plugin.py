"""The entry point. It imports MindSpore only when a hook manager is asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msprobe_core.hookspecs import Backend, hookimpl

if TYPE_CHECKING:
    from msprobe_core.record.backend import HookManager


def _create() -> HookManager:
    from msprobe_mindspore.hooks import MindSporeHooks

    return MindSporeHooks()


def _create_mindtorch() -> HookManager:
    from msprobe_mindspore.mindtorch.hooks import MindTorchHooks

    return MindTorchHooks()


@hookimpl
def msprobe_hook_managers() -> list[Backend]:
    return [Backend("mindspore", "mindspore", _create), Backend("mindtorch", "msadapter", _create_mindtorch)]
