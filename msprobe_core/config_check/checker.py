"""`ConfigChecker`, which packs a running job's settings, weights, inputs and seeds."""

import atexit
import logging
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from msprobe_core.config_check.arguments import as_first_packed, parse_flags
from msprobe_core.config_check.pack import DYNAMIC, add_members, static_members
from msprobe_core.config_check.tensors import PackedValue, describe
from msprobe_core.errors import MsprobeError
from msprobe_core.io import PathLike
from msprobe_core.plugins import Plugins
from msprobe_core.record.backend import Args, HookManager, Kwargs, PassiveObserver, count_ranks
from msprobe_core.record.calls.module_tree import as_models, named_modules
from msprobe_core.record.random_draws import Draw, watch_draws

log = logging.getLogger("msprobe")

MOST_STEPS = 100
_PREFIXES = {"python": "random", "numpy": "np.random"}


class _RandomCalls:
    """Counts the draws of each stack, and notes the seeds."""

    def __init__(self, hooks: HookManager) -> None:
        self.counts: defaultdict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
        self.seeds: dict[str, list[str]] = {}
        self.patches = watch_draws(hooks, self._note, seeds=True)

    def _note(self, draw: Draw) -> None:
        op = f"{_PREFIXES.get(draw.library, draw.library)}.{draw.function}"
        self.counts[op][tuple(frame.replace(", \n ", ", ") for frame in reversed(draw.stack))] += 1
        if draw.seed is not None:
            self.seeds.setdefault(op, []).append(draw.seed)


class ConfigChecker(PassiveObserver):
    """Packs before each of the first 100 calls of `model`, or at once if there is no model.

    >>> ConfigChecker.apply_patches("pytorch")  # at the top of the script
    >>> ConfigChecker(model, ["train.sh"], "npu.zip")
    """

    _random_calls: ClassVar[_RandomCalls | None] = None  # they begin before any checker exists

    def __init__(
        self,
        model: Any = None,
        shell_path: PathLike | Sequence[PathLike] | None = None,
        output_zip_path: PathLike = "./config_check_pack.zip",
        fmk: str = "pytorch",
    ) -> None:
        files = [shell_path] if isinstance(shell_path, str | os.PathLike) else shell_path or []
        self._static = static_members(map(Path, files))
        self._path = Path(output_zip_path).absolute()
        self._hooks: HookManager = Plugins().hook_manager(fmk.lower())
        self._models = {} if model is None else as_models(self._hooks, model)
        self._first = self._hooks.unwrap(next(iter(self._models.values()), None))
        self._observing = ExitStack()
        self._step = 0
        if self._models:
            self._observing.enter_context(self._hooks.observe(self, apis=False))
            atexit.register(self.close)
        else:
            self._pack_run()

    @classmethod
    def apply_patches(cls, fmk: str = "pytorch") -> None:
        """Count random calls and note seeds, from now until the model's first call."""
        if ConfigChecker._random_calls is None:
            ConfigChecker._random_calls = _RandomCalls(Plugins().hook_manager(fmk.lower()))

    @staticmethod
    def compare(bench_zip_path: PathLike, cmp_zip_path: PathLike, output_path: PathLike) -> bool:
        """Write `result.xlsx` and print the verdict. Returns whether nothing differs that can change the numbers."""
        from msprobe_core.config_check.comparison import compare_packs

        verdict = compare_packs(Path(bench_zip_path), Path(cmp_zip_path), Path(output_path))
        print(verdict)
        return verdict.is_clear

    def close(self) -> None:
        """Remove the hooks. The end of the program does this too."""
        atexit.unregister(self.close)
        self._observing.close()
        if self._models and not self._step:
            log.warning("msprobe: the model was never called, so %s has no weights or inputs.", self._path)
            self._models = {}
            self._pack_run()

    def call_module(self, module: Any, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if module is self._first and self._step < MOST_STEPS:
            self._step += 1
            try:
                with self._hooks.shield():
                    self._pack_step(self._step - 1, args, kwargs)
            except Exception as error:  # it must not reach the training
                self._step = MOST_STEPS
                log.warning("msprobe: %s is incomplete (%s). Training goes on.", self._path, error)
        return func(*args, **kwargs)

    def _pack_run(self) -> None:
        rank, ranks, calls = self._hooks.rank(), count_ranks(self._hooks), ConfigChecker._random_calls
        seeds: dict[str, Any] = {"initial seed": self._hooks.initial_seed()}
        members: dict[str, Any] = {f"seeds/rank{rank}.json": seeds}
        if calls is not None:
            calls.patches.close()
            ConfigChecker._random_calls = None
            seeds |= calls.seeds
            members[f"random/rank{rank}.json"] = {
                op: [{"count": count, "stack": stack} for stack, count in stacks.items()]
                for op, stacks in calls.counts.items()
            }
        if rank == 0:
            members |= self._static | _arguments()

        def is_stale(name: str) -> bool:
            owner = int(match[1]) if (match := re.search(r"rank(\d+)", name)) else 0
            return owner == rank or (rank == 0 and owner >= ranks)

        add_members(self._path, members, is_stale)

    def _pack_step(self, step: int, args: Args, kwargs: Kwargs) -> None:
        if step == 0:
            self._pack_run()
        weights, buffers = self._named(self._hooks.parameters), self._named(self._hooks.buffers)
        place = f"step{step}/rank{self._hooks.rank()}"
        members: dict[str, Any] = {}
        contents: dict[str, dict[str, Any]] = {
            f"dataset/{place}/dataset.json": {"args": dict(enumerate(args)), "kwargs": kwargs},
            f"weights/{place}/weight.json": weights | buffers,
        }
        for name, values in contents.items():
            details: dict[str, PackedValue] = {}
            members[name] = describe(self._hooks.tensors, values, "", details)
            for tag in details.keys() & buffers:
                details[tag].is_buffer = True
            members[f"fingerprints/{name}"] = msgspec.to_builtins(details)
        add_members(self._path, members)

    def _named(self, own_tensors: Callable[[Any], Any]) -> dict[str, Any]:
        return {
            f"{path}.{name}".lstrip("."): tensor
            for root, model in self._models.items()
            for path, module in named_modules(self._hooks, model, root if len(self._models) > 1 else "")
            for name, tensor in own_tensors(module).items()
        }


def _arguments() -> dict[str, Any]:
    """The members for Megatron's arguments if it has parsed them, else for the program's command line."""
    settings = parse_flags(sys.argv[1:])
    as_written = as_first_packed(settings)
    with suppress(KeyError, AttributeError, AssertionError, MsprobeError):
        arguments = vars(sys.modules["megatron.training"].get_args())
        as_written = {key: value for key, value in arguments.items() if " at 0x" not in repr(value)}
        # A function or another object is known by its name, without its address.
        settings = {key: re.sub(r" at 0x\w+", "", repr(value)) for key, value in arguments.items()} | as_written
    return {DYNAMIC: settings, f"as_written/{DYNAMIC}": as_written}
