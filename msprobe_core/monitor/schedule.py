"""Which steps are sampled, and what is hooked in them. Both monitors configure it."""

from contextlib import ExitStack

from msprobe_core.monitor.config import MonitorConfig
from msprobe_core.monitor.sampling.activations import SampledActivations
from msprobe_core.monitor.sampling.communication import Communication
from msprobe_core.monitor.sampling.samples import Sample, Sampler
from msprobe_core.monitor.sampling.selection import Model
from msprobe_core.monitor.sampling.weights import SampledWeights


class Schedule:
    """In a step that is not recorded, only the optimizer's step is hooked."""

    def __init__(
        self, sampler: Sampler, model: Model, weights: SampledWeights, config: MonitorConfig, first_step: int
    ) -> None:
        self.sampler, self.weights, self.config = sampler, weights, config
        self.recorded = 0
        self._first_step = first_step
        self._activations = SampledActivations(sampler, model, config)
        self._communication = Communication(sampler, config.cc_distribution)
        self._observing: ExitStack | None = None

    @property
    def is_finished(self) -> bool:
        return self.recorded >= self.config.collect_times

    def selects(self, step: int) -> bool:
        since = step - self._first_step
        return since >= 0 and since % self.config.step_interval == 0 and not self.is_finished

    def begin_step(self, step: int) -> None:
        if not (self.selects(step) and self._is_on_this_rank()):
            self.detach()
            return
        self.sampler.guard.active = True
        self.sampler.begin_step()
        self._activations.begin_step()
        self._communication.begin_step()
        self.sampler.guarded(self.weights.begin_step)
        if self._observing is None:
            self._observe()

    def before_update(self) -> None:
        self.sampler.guarded(self.weights.before_update)

    def end_step(self, step: int) -> None:
        self.recorded += self.selects(step)

    def rows_so_far(self) -> list[Sample]:
        """The rows of the present step, with their values."""
        rows = list(self.sampler.rows.values()) if self.sampler.guard.active else []
        self.sampler.resolve(rows)
        return rows

    def watch_activations(self, wanted: bool) -> None:
        self.config.xy_distribution = wanted
        self._activations.choose()
        if self._observing is not None:
            self._observing.close()
            self._observe()

    def _observe(self) -> None:
        hooks, self._observing = self.sampler.hooks, ExitStack()
        if self._activations.is_needed:
            self._observing.enter_context(hooks.observe(self._activations, apis=False))
        if self.config.cc_distribution.enable:
            self._observing.enter_context(hooks.observe(self._communication, apis=True))

    def detach(self) -> None:
        self.sampler.guard.active = False
        self.weights.detach()
        if self._observing is not None:
            self._observing.close()
            self._observing = None

    def _is_on_this_rank(self) -> bool:
        return not self.config.module_ranks or self.sampler.hooks.rank() in self.config.module_ranks
