"""Sample what collectives send and receive."""

import logging
import re
import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

from msprobe_core.dump.entries import Entry
from msprobe_core.dump.stacks import source_lines
from msprobe_core.io.cells import printable
from msprobe_core.io.portable_paths import same_place
from msprobe_core.monitor.config import CommunicationOptions
from msprobe_core.monitor.sampling.samples import Sampler
from msprobe_core.record.backend import Api, Args, Kwargs, PassiveObserver
from msprobe_core.record.calls.stacks import Stacks

log = logging.getLogger("msprobe")


class Communication(PassiveObserver):
    def __init__(self, sampler: Sampler, options: CommunicationOptions) -> None:
        self._sampler = sampler
        self._options = options
        self._stacks = Stacks(sampler.hooks.library_paths())
        self._calls: Counter[str] = Counter()
        # mindstudio-probe writes a line as `train.py[23]`.
        self._lines = tuple(re.sub(r"\[(\d+)\]$", r":\1", line.strip()) for line in options.cc_codeline)
        self.only_lists = options.enable and options.cc_log_only

    def begin_step(self) -> None:
        self._calls.clear()

    def call_collective(
        self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs, notes: Entry
    ) -> tuple[Any, Callable[[Any], None]]:
        guarded = self._sampler.guarded
        name = guarded(self._begin, api, [*args, *kwargs.values()], sys._getframe(1))
        return func(*args, **kwargs), lambda output: guarded(self._take, name, "post", output) if name else None

    def _begin(self, api: Api, arguments: list[Any], frame: FrameType) -> str | None:
        """The name of the call's rows; None if it is not sampled."""
        if api.prefix == "Compiled":  # compiled regions arrive through this callback too
            return None
        if self._lines or self.only_lists:
            stack = self._stacks.capture(frame, None, None)
            if self.only_lists:
                log.warning("msprobe: %s is called at %s", api.name, printable(stack.source))
                return None
            sites = source_lines(stack.frames)
            if not any(site.endswith(line) or same_place(site, line) for site in sites for line in self._lines):
                return None
        earlier = self._calls[api.name]
        self._calls[api.name] += 1
        name = f"{api.name}@{earlier}" if earlier else api.name
        if self._options.cc_pre_hook:
            self._take(name, "pre", arguments)
        return name

    def _take(self, name: str, side: str, value: Any) -> None:
        sampler = self._sampler
        sampler.keep(sampler.take(f"{side}_{index}", 0, name, tensor) for index, tensor in enumerate(self._in(value)))

    def _in(self, value: Any) -> list[Any]:
        if isinstance(value, tuple | list):
            return [tensor for item in value for tensor in self._in(item)]
        return [value] if isinstance(value, self._sampler.hooks.tensors.type) else []
