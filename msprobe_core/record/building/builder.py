"""`DumpBuilder`: write a dump from the arrays of any runtime. docs/backends.md shows its use."""

import os
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from msprobe_core.dump.entries import encodable
from msprobe_core.dump.schema import UNOBSERVED_UPDATE
from msprobe_core.errors import MsprobeError
from msprobe_core.io.portable_paths import portable_path
from msprobe_core.record.building.arrays import ArrayHooks
from msprobe_core.record.building.quantised import Quantiser
from msprobe_core.record.building.records import AddedCall, BuiltStep, Named
from msprobe_core.record.collectors import Collector, LiveRecord
from msprobe_core.record.config import Config, load_config
from msprobe_core.record.session import Session
from msprobe_core.record.tasks import StatisticsTask, TensorTask

_TASKS = {"statistics": StatisticsTask, "tensor": TensorTask}
_NONE: Named = MappingProxyType({})


class DumpBuilder:
    """Add each call after it has ended, and so after the calls inside it. Its arrays are read at once.

    An array is anything that `numpy.asarray` converts. It comes from the call that gave the same object, or else the
    same values. `inputs` and `outputs` are each an array, a list, or a dictionary.
    """

    def __init__(
        self,
        dump_path: str | os.PathLike[str] | Config,
        framework: str = "numpy",
        *,
        task: str = "statistics",
        rank: int | None = None,
        environment: Mapping[str, Any] = _NONE,
        collector: type[Collector] | None = None,
    ) -> None:
        """`framework` selects the vocabulary. `environment` has versions, the device and `world_size`.

        msprobe's own callers give a whole `Config` for the path, and a `collector` in place of the task's.
        """
        if isinstance(dump_path, Config):
            config = dump_path
        else:
            options = {name: kind.Options for name, kind in _TASKS.items()}
            config = load_config(None, {"dump_path": dump_path, "level": "mix", "task": task}, options)
        _check(config, framework)
        self.environment = dict(environment)
        self._session = Session(config, ArrayHooks(framework, self.environment), collector or _TASKS[config.task])
        self._session.rank_id = rank
        self._session.mark_older_dump()
        self._number, self._is_closed = 0, False
        self._step: BuiltStep | None = None

    @property
    def is_recording(self) -> bool:
        """False in a step that the user has not selected. All that is added to it is ignored."""
        return self._session.selects(self._number)

    @property
    def wants_ops(self) -> bool:
        """False at level L0, where only the ops outside the model are kept."""
        return self._session.config.level != "L0"

    def add_call(
        self,
        path: str,
        op: str,
        inputs: Any,
        outputs: Any,
        parameters: Named = _NONE,
        source: str = "",
        *,
        settings: Named = _NONE,
        buffers: Named = _NONE,
        buffers_after: Named = _NONE,
        computes_in: str | None = None,
        rewritten: tuple[str, float] | None = None,
        quantised: Quantiser | None = None,
    ) -> AddedCall:
        """A call of the module at `path`, such as `blocks.0.norm`, whose class is `op`. The model's path is empty.

        `source` is `file:line`. `computes_in` names a dtype that it works in, if that is coarser than its arrays'.
        `rewritten` names what runs in place of the call's own code, and gives the error that this alone makes.
        """
        state = {"parameters": parameters, "buffers": buffers, "buffers_after": buffers_after}
        facts = {"computes_in": computes_in, "rewritten": rewritten, "quantiser": quantised}
        return self._add(path, op, True, inputs, outputs, state, source, settings, facts)

    def add_op(
        self,
        path: str | None,
        op: str,
        inputs: Any,
        outputs: Any,
        parameters: Named = _NONE,
        source: str = "",
        *,
        settings: Named = _NONE,
        computes_in: str | None = None,
        rewritten: tuple[str, float] | None = None,
        quantised: Quantiser | None = None,
    ) -> AddedCall:
        """An op in the own code of the module at `path`, or outside the model if that is None. Add all ops or none."""
        facts = {"computes_in": computes_in, "rewritten": rewritten, "quantiser": quantised}
        return self._add(path, op, False, inputs, outputs, {"parameters": parameters}, source, settings, facts)

    def note_chosen_outputs(self) -> None:
        """The model was exported with some of its original's outputs, so the original's other ones are no doubt."""
        if (step := self._open()) is not None:
            step.note_chosen_outputs()

    def add_gradients(self, call: AddedCall, outputs: Any, inputs: Any, parameters: Named = _NONE) -> None:
        """The gradients of the call's arrays, each in its array's place. Those of the inputs are this call's share.

        Add all that exist, in the order of the backward pass: None says that no gradient arrived.
        A module that ran twice gets the sums for its parameters once.
        """
        if call.record.name and (step := self._open()) is not None:
            step.add_backward(call, outputs, inputs)
            if parameters:
                step.add_parameter_gradients(call, parameters)

    def add_update(
        self,
        optimizer: str | None,
        before: Named,
        gradients: Named,
        after: Named,
        source: str = "",
        *,
        settings: Named = _NONE,
    ) -> None:
        """A step of an optimizer, such as `AdamW`. The weights and gradients are keyed like `blocks.0.fc.weight`.

        None stands for an update of which only the weights are known. It has no gradients and no settings.
        """
        if (step := self._open()) is not None:
            sections = {"parameters": before, "gradients": gradients, "parameters_after": after}
            step.add_update(
                encodable(optimizer or UNOBSERVED_UPDATE), sections, settings, encodable(portable_path(source))
            )

    def add_clipping(self, norm: Any = None, source: str = "") -> None:
        """The gradients are clipped before the update. If that is by their joint norm, give it as an array."""
        op = "clamp" if norm is None else "gradient_norm"
        self._add(None, op, False, [], [norm], {"parameters": _NONE}, source, _NONE, {"region": "clip_grad"})

    def add_doubt(self, message: str, remedy: str) -> None:
        """Something in this step was not seen, or may not be what the program did. It rules out `close`."""
        if (step := self._open()) is not None:
            step.add_doubt(encodable(message), encodable(remedy))

    def step(self, complete: bool = True) -> None:
        """Write this step's files, and go on with the next step."""
        self._session.end_step(complete)
        self._number, self._step = self._number + 1, None

    def close(self, complete: bool = True) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._session.close(complete)

    def __enter__(self) -> "DumpBuilder":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close(complete=error_type is None)

    def _add(
        self,
        path: str | None,
        op: str,
        is_module: bool,
        inputs: Any,
        outputs: Any,
        state: dict[str, Named],
        source: str,
        settings: Named,
        facts: Named,
    ) -> AddedCall:
        is_path = isinstance(path, str) or (path is None and not is_module)
        if not (is_path and isinstance(op, str) and (op or is_module) and isinstance(source, str)):
            raise MsprobeError(
                f"A call needs its path, its op and its source as text, not {(path, op, source)!r:.200}."
            )
        for name, named in {**state, "settings": settings}.items():
            if not isinstance(named, Mapping):
                raise MsprobeError(f"The {name} of {path or op} must be a dictionary, not {type(named).__name__}.")
        step = self._open()
        if step is None or not (is_module or path is None or self.wants_ops):
            return AddedCall(LiveRecord("", {}), path)
        body = {"source": encodable(portable_path(source)), "settings": settings}
        body.update((name, fact) for name, fact in facts.items() if fact is not None)
        return step.add_forward(path, encodable(op), is_module, inputs, outputs, state, body)

    def _open(self) -> BuiltStep | None:
        if self._is_closed:
            raise MsprobeError("This DumpBuilder is closed. Add the calls inside its `with` block.")
        if self._step is None and self.is_recording:
            if (recording := self._session.open(self._number)) is None:
                raise MsprobeError(f"Cannot write to {self._session.config.dump_path}. Choose another folder.")
            self._step = BuiltStep(recording, self.wants_ops)
        return self._step


def _check(config: Config, framework: str) -> None:
    options = config.options
    is_narrowed = options.scope or options.list or set(options.data_mode) - {"all"} or config.risk_level != "ALL"
    is_altered = any((config.isolate, config.load, getattr(options, "bench_path", "")))
    if config.task not in _TASKS or config.level not in ("L0", "L1", "mix") or is_narrowed or is_altered:
        raise MsprobeError(
            f"The {framework} backend records whole steps as they run. Use the task statistics or tensor at level L0 or"
            " mix, without `scope`, `list`, `data_mode`, `risk_level`, `bench_path`, `isolate` and `load`."
        )
