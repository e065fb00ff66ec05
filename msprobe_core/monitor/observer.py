"""An observer that lets every call through. The monitor's observers override what they need."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from msprobe_core.dump.entries import Entry
from msprobe_core.record.backend import Api, Args, Kwargs


class Bystander:
    def call_module(self, module: Any, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        return func(*args, **kwargs)

    def call_api(
        self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs, written: tuple[Args, Kwargs] | None = None
    ) -> Any:
        return func(*args, **kwargs)

    def call_collective(
        self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs, notes: Entry
    ) -> tuple[Any, Callable[[Any], None]]:
        return func(*args, **kwargs), lambda output: None

    def optimizer_step(self, optimizer: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def region(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()
