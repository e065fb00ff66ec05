"""Test each step's values with the alert rules, and keep the history that they need."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

from msprobe_core.errors import MsprobeError
from msprobe_core.io.settings import choose
from msprobe_core.monitor.config import RuleChoice
from msprobe_core.monitor.rules import Reading, Rule
from msprobe_core.monitor.sampling.samples import Sample

_DECAY = 0.99


def create_rules(choices: Iterable[RuleChoice], offered: Mapping[str, Callable[..., Rule]]) -> list[tuple[str, Rule]]:
    rules = []
    for choice in choices:
        name = choose(choice.rule_name, offered, "alert: rule_name")
        try:
            rules.append((name, offered[name](**{key.lower(): value for key, value in choice.args.items()})))
        except (TypeError, ValueError) as error:
            raise MsprobeError(f"alert: the `args` of {name} do not fit it: {error}.") from None
    return rules


class Alerts:
    def __init__(self, rules: list[tuple[str, Rule]], rank: int) -> None:
        self._rules = rules
        self._rank = rank
        self._history: dict[tuple[str, str], float] = {}
        self._masked_from_the_start: dict[str, bool] = {}

    def check(self, step: int, samples: Iterable[Sample]) -> Iterator[tuple[Sample, str]]:
        """The samples that a rule objects to, each with the first objection."""
        if not self._rules:
            return
        for sample in samples:
            tag = sample.tag(self._rank)
            if (sample.summary is None and not sample.derived) or self._is_masked(tag, sample):
                continue
            values = {op: value for op, value in sample.values.items() if op != "id" or not sample.shape}
            if sample.summary is not None and not sample.summary.finite:  # whichever ops are configured
                values.setdefault("norm", math.nan if sample.summary.nan else math.inf)
            objections = [found for op, value in values.items() if (found := self._test(step, tag, op, value))]
            if objections:
                yield sample, objections[0]

    def _test(self, step: int, tag: str, op: str, value: float) -> str | None:
        history = self._history.get((tag, op))
        if math.isfinite(value) and (value or history):
            self._history[tag, op] = abs(value) if history is None else _DECAY * history + (1 - _DECAY) * abs(value)
        reading = Reading(tag, op, value, history)
        for name, rule in self._rules:
            if rule.fires(reading):
                found = f"Rule {name} reports anomaly signal in {(tag, op)} at step {step}, current value {value}"
                return f"{found}." if history is None else f"{found}, history mean {history}."
        return None

    def _is_masked(self, tag: str, sample: Sample) -> bool:
        """Attention uses -inf on purpose. A mask holds only zeros beside it, and masked scores have always had it."""
        summary = sample.summary
        if sample.kind != "actv" or summary is None:
            return False
        masked = summary.neginf > 0 and not (summary.nan or summary.posinf)
        always = self._masked_from_the_start.setdefault(tag, masked)
        return masked and (always or summary.norm == 0)
