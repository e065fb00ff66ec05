"""Sample what goes into and out of modules, and the gradients of both."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import FrameType
from typing import Any

from msprobe_core.monitor.config import MonitorConfig
from msprobe_core.monitor.sampling import features
from msprobe_core.monitor.sampling.samples import Sample, Sampler
from msprobe_core.monitor.sampling.selection import Model, ModelPart
from msprobe_core.record.backend import Args, Kwargs, PassiveObserver
from msprobe_core.record.calls.stacks import Stacks
from msprobe_core.record.gradients.graph_hooks import GradientWatch, NamedTensors


class _Call:
    """One call of a module, and the sink of its gradients."""

    __slots__ = ("_arrived", "_sampler", "guarded", "inputs", "micro", "name", "outputs", "part", "samples", "watched")

    def __init__(self, sampler: Sampler, part: ModelPart, name: str, micro: int) -> None:
        self._sampler = sampler
        self.guarded = sampler.guarded
        self._arrived: dict[str | None, Sample] = {}
        self.part, self.name, self.micro = part, name, micro
        self.samples: list[Sample] = []
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.watched: tuple[list[str | None], list[str]] = [], []
        """The inputs and outputs in the order in which their gradients are reported."""

    def take(self, kind: str, slot: str | None, value: Any) -> Sample:
        return self._sampler.take(kind, self.part.stage, f"{self.name}.{slot}", value, self.micro)

    def incoming(self, index: int, gradient: Any) -> None:
        slot = self.watched[1][index]
        self._arrived[slot] = self.take("actv_grad", slot, gradient)

    def outgoing(self, gradients: list[Any]) -> None:
        arrived, self._arrived = self._arrived, {}
        for slot, gradient in zip(self.watched[0], gradients):
            arrived[slot] = self.take("actv_grad", slot, gradient)
        self._sampler.keep(
            arrived.get(slot) or self.take("actv_grad", slot, None) for slot in self.inputs + self.outputs
        )

    def unfinished(self, finish: Callable[[], None]) -> None:
        if (autograd := self._sampler.hooks.autograd) is not None:
            autograd.after_backward(partial(self.guarded, finish))


class _Replay(_Call):
    """Reentrant checkpointing has a graph only when it runs a call again, so the gradients are named for the first."""

    __slots__ = ("_waiting",)

    def __init__(self, sampler: Sampler, part: ModelPart, waiting: list[_Call]) -> None:
        super().__init__(sampler, part, part.name, 0)
        self._waiting = waiting

    def incoming(self, index: int, gradient: Any) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:  # micro-batches go backward in their order, and the calls within one in reverse
            first = waiting.pop(max(at for at, call in enumerate(waiting) if call.micro == waiting[0].micro))
            self.name, self.micro = first.name, first.micro
        super().incoming(index, gradient)


class SampledActivations(PassiveObserver):
    def __init__(self, sampler: Sampler, model: Model, config: MonitorConfig) -> None:
        self._sampler = sampler
        self._hooks = sampler.hooks
        self._model = model
        self._config = config
        self.stacks: dict[str, str] = {}
        """Where each module was first called."""
        self._stacks = Stacks(self._hooks.library_paths())
        self._open_stages: set[int] = set()
        self.choose()
        self.begin_step()

    def choose(self) -> None:
        """Find the modules that the configuration asks for."""
        model, config = self._model, self._config
        everything = config.all_xy or config.print_struct or not config.targets
        chosen = model.modules if everything else model.choose_modules(config.targets)
        self._sampled = set(chosen) if config.xy_distribution or config.print_struct else set()
        targets = config.l2_targets if config.recording_l2_features else {}
        self._attentions = set(model.choose_modules(targets.get("attention_hook", ())))
        self._routers = set(model.choose_modules(targets.get("moe_router_logit_hook", ())))
        self._traced = set(chosen) if config.stack_info else set()
        wanted = self._sampled | self._attentions | self._routers | self._traced
        self.is_needed = bool(wanted)
        self._parts = {id(part.value): part for part in model.modules if part in wanted or not part.path}

    def begin_step(self) -> None:
        self._passes: Counter[int] = Counter()
        self._calls: Counter[tuple[ModelPart, int | None]] = Counter()
        self._without_graph: dict[ModelPart, list[_Call]] = {}
        self.only_evaluated: bool | None = None
        """Whether the model ran in this step, but never in training mode."""

    def call_module(self, module: Any, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        part = self._parts.get(id(module))
        begun = None if part is None else self._sampler.guarded(self._begin, part, args, kwargs, sys._getframe(1))
        if part is None or begun is None:
            return func(*args, **kwargs)
        try:
            output = func(*args, **kwargs)
        finally:
            if not part.path:
                self._open_stages.discard(part.stage)
        self._sampler.guarded(self._end, *begun, output)
        return output

    def _begin(
        self, part: ModelPart, args: Args, kwargs: Kwargs, frame: FrameType
    ) -> tuple[_Call, GradientWatch | None, bool] | None:
        autograd, is_training = self._hooks.autograd, self._sampler.framework.is_training
        replayed = autograd is not None and autograd.in_backward()
        if not (is_training(part.value) or is_training(self._model.stages[part.stage])):
            self.only_evaluated = self.only_evaluated is not False
            return None
        self.only_evaluated = False
        if replayed and not self._without_graph.get(part):
            return None
        call = _Replay(self._sampler, part, self._without_graph[part]) if replayed else self._new_call(part)
        if part in self._traced:
            self._traced.remove(part)
            self.stacks[f"{part.stage}:{part.name}"] = " \n".join(self._stacks.capture(frame, None, None).frames)
        if part in self._attentions and not replayed:
            self._take_attention(call, self._tensors_in(_slots("input", [*args, *kwargs.values()])))
        if part not in self._sampled:
            return call, None, replayed
        inputs = _slots("input", [*args, *kwargs.values()])
        call.inputs = [slot for slot, _ in inputs]
        if not (replayed or self._config.backward_only):
            call.samples = [call.take("actv", slot, value) for slot, value in inputs]
        if autograd is None or self._config.forward_only:
            return call, None, replayed
        if (mark := autograd.mark()) is not None:
            return call, GradientWatch(autograd, mark, self._tensors_in(inputs)), replayed
        if not replayed:
            self._without_graph.setdefault(part, []).append(call)
        return call, None, replayed

    def _new_call(self, part: ModelPart) -> _Call:
        """A micro-batch is a call of the stage's model. Further calls of a module within it are `name@1` and so on."""
        if not part.path:
            self._passes[part.stage] += 1
            self._open_stages.add(part.stage)
        micro = self._passes[part.stage] - 1 if part.stage in self._open_stages else None
        earlier = self._calls[part, micro]
        self._calls[part, micro] += 1
        if micro is None:  # the model was entered by another method than a call
            return _Call(self._sampler, part, part.name, self._passes[part.stage] + earlier)
        return _Call(self._sampler, part, f"{part.name}@{earlier}" if earlier else part.name, micro)

    def _end(self, call: _Call, watch: GradientWatch | None, replayed: bool, output: Any) -> None:
        several = (
            output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else None
        )
        outputs = _slots("output", [output] if several is None else list(several))
        if call.part in self._sampled and not (replayed or self._config.backward_only):
            self._sampler.keep(call.samples + [call.take("actv", slot, value) for slot, value in outputs])
        if watch is not None:
            call.outputs = [slot for slot, _ in outputs]
            watch.attach(self._tensors_in(outputs), call)
            call.watched = watch.inputs, watch.outputs
        if call.part in self._routers and not replayed:
            logits = self._tensors_in(outputs)[0][1]
            self._take_features("moe_router_logit_hook", "moe_router", call, features.router_logits, [logits])

    def _take_attention(self, call: _Call, inputs: NamedTensors) -> None:
        pair = [tensor for _, tensor in inputs[:2]]
        if len(pair) < 2 or any(tensor.ndim != 4 for tensor in pair):
            complaint = f"attention_hook needs a query and a key of four axes as the first inputs of {call.name!r}."
            self._sampler.warn_once(call.name, complaint)
            return
        floats, batch_first = self._sampler.framework.floats, self._config.sa_order.startswith("b")
        heads = [floats(tensor)[0, :, 0] if batch_first else floats(tensor)[:, 0, 0] for tensor in pair]
        self._take_features("attention_hook", "attention", call, features.attention, heads)

    def _take_features(self, kind: str, label: str, call: _Call, compute: Callable[..., Any], given: list[Any]) -> None:
        framework = self._sampler.framework
        with framework.full_precision(given[0]):
            found = compute(framework.math, *map(framework.floats, given))
        self._sampler.take_features(kind, call.part.stage, f"{call.name}.{label}", found, call.micro)

    def _tensors_in(self, slots: Iterable[tuple[str, Any]]) -> NamedTensors:
        return [slot for slot in slots if isinstance(slot[1], self._hooks.tensors.type)]


def _slots(side: str, values: list[Any]) -> list[tuple[str, Any]]:
    """`input` for a single value, else `input_0` and so on. A container of tensors adds an index of its own."""
    slots = []
    for index, value in enumerate(values):
        name = side if len(values) == 1 else f"{side}_{index}"
        inner = list(value.values()) if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
        if any(hasattr(item, "shape") for item in inner):
            slots += [(f"{name}_{place}", item) for place, item in enumerate(inner)]
        else:
            slots.append((name, value))
    return slots
