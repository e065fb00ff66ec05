"""Sample the parameters, their gradients and the optimizer's state."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from msprobe_core.monitor.access import OptimizerAccess
from msprobe_core.monitor.config import MonitorConfig
from msprobe_core.monitor.sampling import features
from msprobe_core.monitor.sampling.samples import Sample, Sampler
from msprobe_core.monitor.sampling.selection import Model, ModelPart

_WEIGHT_FEATURES = {
    "linear_hook": ("linear", features.linear),
    "moe_router_weight_hook": ("moe_router", features.router_weight),
}


@dataclass(slots=True)
class WeightStep:
    """What one step did to one parameter: the evidence for the checks."""

    part: ModelPart
    unreduced: Sample | None = None
    gradient: Sample | None = None
    updated: Sample | None = None
    master: Sample | None = None
    """The copy that the optimizer updates, after the step. None if it lies on another rank."""
    trainable: bool = True
    rate: float | None = None
    """None if the optimizer does not hold the parameter."""

    def samples(self) -> list[Sample]:
        return [sample for sample in (self.unreduced, self.gradient, self.updated, self.master) if sample is not None]


class SampledWeights:
    def __init__(
        self,
        sampler: Sampler,
        model: Model,
        config: MonitorConfig,
        access: OptimizerAccess,
        is_duplicate: Callable[[Any], bool],
        compares_replicas: bool,
    ) -> None:
        self.parts = model.choose_weights(list(config.targets))
        self._sampler = sampler
        self._config = config
        self._access = access
        self._is_duplicate = is_duplicate
        self._wants_unreduced = config.wg_distribution or compares_replicas
        targets = config.l2_targets if config.recording_l2_features else {}
        self._featured = [
            (kind, part) for kind in _WEIGHT_FEATURES for part in model.choose_modules(targets.get(kind, ()))
        ]
        self._hooked: list[ModelPart] = []
        self._hooks = ExitStack()
        self._arrivals: Counter[int] = Counter()
        self.steps: dict[int, WeightStep] = {}

    def begin_step(self) -> None:
        self._arrivals.clear()
        self.steps = {id(part.value): WeightStep(part) for part in self.parts}
        trainable = [part for part in self.parts if part.value.requires_grad and self._wants_unreduced]
        if trainable != self._hooked:
            self.detach()
            callback = partial(self._sampler.guarded, self._accumulated)
            self._hooks.enter_context(self._access.accumulations([part.value for part in trainable], callback))
            self._hooked = trainable

    def detach(self) -> None:
        self._hooks.close()
        self._hooked = []

    def take_gradients(self) -> None:
        for step in self.steps.values():
            gradient = self._access.gradient(step.part.value)
            if gradient is not None:
                written = self._config.wg_distribution and not self._is_duplicate(step.part.value)
                step.gradient = self._take("post_grad", step.part, gradient, written)

    def before_update(self) -> None:
        config, groups = self._config, self._access.groups()
        if config.wg_distribution or config.checks:
            self._sampler.guarded(self.take_gradients)
        for key, step in self.steps.items():
            part, group = step.part, groups.get(key)
            step.trainable = part.value.requires_grad
            step.rate = None if group is None else float(group.get("lr") or 0)
            if config.param_distribution:
                self._take("param_origin", part, self._access.weight(part.value))
            if config.mv_distribution or config.mg_direction or config.ur_distribution:
                self._sampler.guarded(self._take_state, part, group or {})
        for kind, part in self._featured:
            self._sampler.guarded(self._take_features, kind, part)

    def after_update(self) -> None:
        written = self._config.param_distribution
        if not (written or self._config.checks):
            return
        for step in self.steps.values():
            parameter = step.part.value
            if written or step.trainable:
                step.updated = self._take("param_updated", step.part, self._access.weight(parameter), written)
                master = self._access.master(parameter)
                if master is not None:
                    step.master = (
                        step.updated if master is parameter else self._take("master", step.part, master, False)
                    )

    def _accumulated(self, parameter: Any, gradient: Any) -> None:
        key = id(parameter)
        if (step := self.steps.get(key)) is not None:
            micro = self._arrivals[key] if self._config.monitor_mbs_grad else None
            self._arrivals[key] += 1
            kind = "pre_grad" if hasattr(parameter, "main_grad") else "acc_grad"
            step.unreduced = self._take(kind, step.part, gradient, self._config.wg_distribution, micro)

    def _take_state(self, part: ModelPart, group: Mapping[str, Any]) -> None:
        config, framework = self._config, self._sampler.framework
        state = self._access.state(part.value)
        first, second = state.get("exp_avg"), state.get("exp_avg_sq")
        for kind, moment in (("exp_avg", first), ("exp_avg_sq", second)):
            if config.mv_distribution and moment is not None:
                self._take(kind, part, moment)
        if config.mg_direction and (gradient := self._access.gradient(part.value)) is not None:
            gradient = framework.floats(gradient)
            momentum = state.get("momentum_buffer") if first is None else first
            if momentum is None:  # with no history, there is nothing to disagree with
                gradient = momentum = framework.math.ones_like(gradient)
            self._take("mg_direction", part, features.agreement(framework.math, gradient, framework.floats(momentum)))
        if config.ur_distribution and first is not None and second is not None:
            moments = framework.floats(first), framework.floats(second)
            settings = state.get("step", group.get("step")), group["betas"], group["eps"]
            for kind, value in features.adam_steps(framework.math, *moments, *settings).items():
                self._take(kind, part, value)

    def _take_features(self, kind: str, part: ModelPart) -> None:
        label, compute = _WEIGHT_FEATURES[kind]
        matrices = [value for value in self._sampler.hooks.parameters(part.value).values() if len(value.shape) > 1]
        if not matrices:
            self._sampler.warn_once(
                part.path, f"{kind} needs a module with a weight matrix, and {part.path!r} has none."
            )
            return
        framework = self._sampler.framework
        with framework.full_precision(matrices[0]):
            found = compute(framework.math, framework.floats(matrices[0]))
        self._sampler.take_features(kind, part.stage, f"{part.name}.{label}", found, None)

    def _take(self, kind: str, part: ModelPart, tensor: Any, written: bool = True, micro: int | None = None) -> Sample:
        sample = self._sampler.take(kind, part.stage, part.name, tensor, micro, None if written else ())
        if written:
            self._sampler.keep([sample])
        return sample
