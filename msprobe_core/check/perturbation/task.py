"""The task `free_benchmark`."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal

from msprobe_core.check.calls.cases import dtype_of
from msprobe_core.check.perturbation import changes
from msprobe_core.check.perturbation.findings import PerturbationFindings
from msprobe_core.check.perturbation.preheat import Preheat
from msprobe_core.check.perturbation.repair import repaired
from msprobe_core.check.perturbation.rerun import PerturbedCall, Sensitivity
from msprobe_core.check.reference.operators import Results, load_operators
from msprobe_core.dump.entries import Entry
from msprobe_core.dump.parser import Parser, as_read
from msprobe_core.dump.records import Tensor, walk
from msprobe_core.errors import MsprobeError
from msprobe_core.ops.names import is_collective, kernel_name
from msprobe_core.ops.traits import Trait, traits_of
from msprobe_core.plugins import Plugins
from msprobe_core.record.backend import Api, Args, Kwargs
from msprobe_core.record.collectors import Collector, Context, LiveRecord
from msprobe_core.record.config import TaskOptions

log = logging.getLogger("msprobe")

Mode = Literal["improve_precision", "add_noise", "bit_noise", "change_value", "no_change", "to_cpu"]


class PerturbationOptions(TaskOptions, kw_only=True):
    pert_mode: Mode = "improve_precision"
    handler_type: Literal["check", "fix"] = "check"
    fuzz_device: Literal["npu", "cuda", "cpu"] | None = None
    fuzz_level: Literal["L1"] = "L1"
    fuzz_stage: Literal["forward", "backward"] = "forward"
    if_preheat: bool = False
    preheat_step: int = 15
    max_sample: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fuzz_device and (self.fuzz_device == "cpu") != (self.pert_mode == "to_cpu"):
            raise ValueError("fuzz_device is cpu exactly when pert_mode is to_cpu. Change one, or remove fuzz_device")
        if self.handler_type == "fix" and self.pert_mode not in ("improve_precision", "to_cpu"):
            raise ValueError("the handler `fix` needs the pert_mode improve_precision or to_cpu")
        if self.handler_type == "fix" and (self.fuzz_stage != "forward" or self.if_preheat):
            raise ValueError("the handler `fix` works in the forward stage, without if_preheat")
        if min(self.preheat_step, self.max_sample) < 1:
            raise ValueError("preheat_step and max_sample must be at least 1")


class Perturbation(Collector):
    """Probes each selected call on copies of its arguments, so `check` leaves the run exactly as it was."""

    Options = PerturbationOptions

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        options, framework = self.options, context.hooks.framework
        if context.config.level not in ("L1", "mix"):
            raise MsprobeError(
                f"`free_benchmark` perturbs API calls, and level {context.config.level} has none. Use L1."
            )
        if not context.hooks.mixes_devices and (options.pert_mode == "to_cpu" or options.if_preheat):
            raise MsprobeError(f"to_cpu and if_preheat need a second device in one process, which {framework} lacks.")
        self._operators_on = cache(partial(load_operators, Plugins(), framework))
        self._host = self._operators_on("cpu" if context.hooks.mixes_devices else "auto")
        self._findings = PerturbationFindings(context.config.dump_path, context.rank, options.pert_mode, framework)
        self._preheat = Preheat(options.preheat_step, options.max_sample) if options.if_preheat else None
        self._awaiting: dict[str, tuple[PerturbedCall, LiveRecord]] = {}
        """By forward record: the calls that are probed when their gradient arrives."""

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        self._awaiting.clear()
        if self._preheat is not None:
            self._preheat.begin_step()

    def tensor(self, record: LiveRecord, tensor: Any, row: str, produced: bool) -> Entry:
        entry = self.context.hooks.tensors.describe(tensor)
        is_incoming = record.body.get("forward") in self._awaiting and row.startswith(f"{record.name}.input")
        return self.hold(record, tensor, row, entry) if is_incoming else entry

    def run(self, record: LiveRecord, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if record.api is not None and _can_repeat(record.api):
            try:
                if (repair := self._probe_forward(record, func, args, kwargs)) is not None:
                    return repair()
            except Exception as error:  # the program's own call follows, and raises if it is the call that is wrong
                self._give_up(record, error)
        return func(*args, **kwargs)

    def keep(self, record: LiveRecord) -> bool:
        if record.held:
            probe, forward = self._awaiting.pop(record.body["forward"])
            results = walk(Parser().record(forward.name, as_read(forward.body)).output or (), "output")
            places = [[path for path, _ in results].index(path) for path in record.body["gradient_of"]["input"]]
            incoming = {places[int(row.rpartition(".")[2])]: array for row, _, array in record.held}
            probe.trial = probe.trial.with_gradients(probe.trial.wanted, incoming)
            probe.dtype = next((dtype_of(entry) for _, entry in results[:1] if isinstance(entry, Tensor)), None)
            try:
                self._unstable(probe, probe.run(), record.name, forward.body.get("source", ""))
            except Exception as error:
                self._give_up(record, error)
        return False

    def close(self) -> None:
        log.warning("msprobe: %s", self._findings.summary(self.options.handler_type == "fix"))

    def _probe_forward(
        self, record: LiveRecord, func: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Callable[[], Any] | None:
        """Returns the function that replaces the call, if it is to be fixed."""
        autograd, fixes = self.context.hooks.autograd, self.options.handler_type == "fix"
        in_backward = self.options.fuzz_stage == "backward"
        with self.context.hooks.shield():
            if in_backward and (autograd is None or autograd.mark() is None):
                return None
            if (captured := PerturbedCall.capture(func, args, kwargs, self._host, self._operators_on)) is None:
                return None
            probe, tensors = captured
            if in_backward and autograd is not None:
                probe.trial.wanted = [path for path, tensor in tensors.items() if autograd.edges(tensor)]
                self._awaiting.update({record.name: (probe, record)} if probe.trial.wanted else {})
                return None
            try:
                before = probe.run()
            except (RuntimeError, TypeError):
                # An earlier result that was left in float32 has met weights in half precision.
                halves = [
                    array.dtype.name for array in probe.trial.inputs.values() if changes.is_half(array.dtype.name)
                ]
                if not (fixes and halves and self._findings.found):
                    raise
                probe.dtype = halves[0]
                before = probe.run()
            unstable = self._unstable(probe, before, record.name, record.body.get("source", ""))
        if not (fixes and (unstable or probe.dtype)):
            return None
        dtypes = [None if array is None else array.dtype.name for array in before.outputs]
        return partial(repaired, probe, tensors, dtypes, self._host if self.options.pert_mode == "to_cpu" else None)

    def _unstable(self, probe: PerturbedCall, before: Results, name: str, source: str) -> bool:
        readings = probe.readings(self.options.pert_mode, before, self._host)
        self._findings.probed += bool(readings)
        op = name.rsplit(".", 2)[0]
        unstable = [reading for reading in readings if reading.change.ratio > self._limit(op, probe, before, reading)]
        if unstable:
            self._findings.add(name, source, self.options.fuzz_stage, self.step, unstable)
        return bool(unstable)

    def _limit(self, op: str, probe: PerturbedCall, before: Results, reading: Sensitivity) -> float:
        key = (op, reading.before.dtype.name)
        if self.options.pert_mode == "no_change":
            return 1.0
        if self._preheat is None:
            return changes.usual_limit(key[1])
        if self._preheat.wants(key):
            for position, old, on_cpu in probe.pairs(before, probe.run(operators=self._host)):
                if position == reading.position:
                    confirmed = changes.compare(old, on_cpu).relative <= changes.usual_limit(key[1]) - 1
                    self._preheat.add(key, reading.change.ratio, confirmed)
        return self._preheat.limit(key)

    def _give_up(self, record: LiveRecord, error: Exception) -> None:
        self._findings.failures[record.name.rsplit(".", 2)[0]] += 1
        log.debug("msprobe: could not perturb %s", record.name, exc_info=error)


def _can_repeat(api: Api) -> bool:
    """A random op may keep a state of its own, which a further run would advance."""
    name = kernel_name(api.name)
    is_random = Trait.SAMPLING in traits_of(name) or any(word in name for word in ("dropout", "rand", "shuffle"))
    return not (
        is_random
        or Trait.CAST in traits_of(name)
        or is_collective(api.prefix)
        or Trait.ALLOCATING in traits_of(api.name)
        or api.prefix == "Jit"
    )
