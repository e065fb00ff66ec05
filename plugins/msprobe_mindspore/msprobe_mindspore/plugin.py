"""The entry point. It imports MindSpore only when something that needs it is asked for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msprobe_core.hookspecs import Backend, hookimpl
from msprobe_core.record.detection import is_mindtorch
from msprobe_core.registry import ApiRegistry

if TYPE_CHECKING:
    from msprobe_core.check.reference.operators import Operators
    from msprobe_core.record.backend import HookManager


def _create() -> HookManager:
    from msprobe_mindspore.hooks import MindSporeHooks

    return MindSporeHooks()


def _create_mindtorch() -> HookManager:
    from msprobe_mindspore.mindtorch.hooks import MindTorchHooks

    return MindTorchHooks()


def _monitor() -> Any:
    from msprobe_mindspore.monitor.framework import MindSporeFramework

    return MindSporeFramework()


def _operators(framework: str, device: str) -> Operators:
    from msprobe_mindspore.check.operators import MindSporeOperators

    return MindSporeOperators(framework, device)


def _definitions() -> Mapping[str, Callable[..., Any]]:
    from msprobe_mindspore.check import definitions, primitives

    return {**definitions.DEFINITIONS, **primitives.DEFINITIONS}


@hookimpl
def msprobe_hook_managers() -> list[Backend]:
    return [
        Backend("mindspore", "mindspore", _create, monitor=_monitor, serves_another=is_mindtorch),
        Backend("mindtorch", "msadapter", _create_mindtorch, monitor=_monitor),
    ]


@hookimpl
def msprobe_api_registries() -> list[ApiRegistry]:
    script = Path(__file__).parent / "check" / "mindspore.py.jinja"
    return [
        ApiRegistry(
            ("mindspore",), references=_definitions, namesakes={"Mint": "Torch", "MintFunctional": "Functional"}
        ),
        *(
            ApiRegistry((name,), operators=partial(_operators, name), script=script)
            for name in ("mindspore", "mindtorch")
        ),
    ]
