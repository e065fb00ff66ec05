"""What is particular to torch_npu: finding it, and driving its dump of kernels (level L2)."""

import json
import logging
import os
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from msprobe_core.dump.names import other_direction, parse_name
from msprobe_core.errors import MsprobeError, did_you_mean
from msprobe_core.record.backend import Api, Args, HookManager, Kwargs, PassiveObserver
from msprobe_core.record.config import Config
from msprobe_core.record.gradients.graph_hooks import GradientWatch
from msprobe_core.record.guard import Guard
from msprobe_core.record.values.encoder import tensors_in

log = logging.getLogger("msprobe")


def driver() -> Any:
    """`torch_npu.npu`, or None without a usable NPU. PyTorch itself imports torch_npu where that is installed."""
    npu = getattr(sys.modules.get("torch_npu"), "npu", None)
    return npu if npu is not None and npu.is_available() else None


def version() -> str:
    return str(sys.modules["torch_npu"].__version__)


class NpuKernelDump(PassiveObserver):
    """Switches the device's own dump on for one API call, forward or backward."""

    def __init__(self, config: Config, folder: Path, hooks: HookManager) -> None:
        options = config.options
        if (
            config.task != "tensor"
            or options.scope
            or len(options.list) != 1
            or parse_name(options.list[0]).kind != "api"
        ):
            raise MsprobeError(
                'Level L2 needs the task "tensor", no `scope`, and in `list` the full name of one API record, such as'
                ' "Functional.linear.0.forward". Record at level L1 first to find the name.'
            )
        self._driver = driver()
        if self._driver is None:
            raise MsprobeError(
                "Level L2 dumps the kernels of an Ascend NPU, so it needs that device, CANN and torch_npu (the extra"
                " `npu` of msprobe-torch). On other devices use level L1 or mix."
            )
        self._wanted: str = options.list[0]
        self._hooks = hooks
        self._step_folder = folder.parent
        self._called: list[str] = []
        self._counts: Counter[str] = Counter()
        self._is_on = False
        self.guarded = Guard(hooks, partial(log.warning, "msprobe: the kernel dump failed (%s)."), active=True).run

    def call_api(self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs, written: Any = None) -> Any:
        label = f"{api.prefix}.{api.name}"
        name = f"{label}.{self._counts[label]}.forward"
        self._counts[label] += 1
        self._called += name, other_direction(name, "backward")
        if self._wanted == self._called[-1]:
            return self._call_and_watch(func, args, kwargs)
        if self._wanted == name:
            self._switch(on=True)
            try:
                return func(*args, **kwargs)
            finally:
                self._switch(on=False)
        return func(*args, **kwargs)

    def finish(self) -> None:
        self._switch(on=False)
        if self._wanted not in self._called:
            hint = did_you_mean(self._wanted, self._called, limit=3)
            log.warning("msprobe: `list` entry %r matched no call.%s", self._wanted, hint)

    def incoming(self, index: int, gradient: Any) -> None:
        self._switch(on=True)

    def outgoing(self, gradients: list[Any]) -> None:
        self._switch(on=False)

    def unfinished(self, finish: Callable[[], None]) -> None:
        assert self._hooks.autograd is not None
        self._hooks.autograd.after_backward(finish)

    def _call_and_watch(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        autograd = self._hooks.autograd
        if autograd is None or (mark := autograd.mark()) is None:
            return func(*args, **kwargs)
        with self._hooks.shield():
            watch = GradientWatch(autograd, mark, tensors_in(self._hooks.tensors, (args, kwargs)))
        output = func(*args, **kwargs)
        self.guarded(watch.attach, tensors_in(self._hooks.tensors, output), self)
        return output

    def _switch(self, on: bool) -> None:
        if on == self._is_on:
            return
        self._is_on = on
        self._driver.synchronize()
        if on:
            self._driver.init_dump()
            self._driver.set_dump(str(self._write_settings()))
        else:
            self._driver.finalize_dump()
        self._driver.synchronize()

    def _write_settings(self) -> Path:
        self._step_folder.mkdir(parents=True, exist_ok=True)
        file = self._step_folder / f"kernel_config_{os.getpid()}.json"
        settings = {"dump_list": [], "dump_path": str(self._step_folder), "dump_mode": "all", "dump_op_switch": "on"}
        file.write_text(json.dumps({"dump": settings}))
        return file
