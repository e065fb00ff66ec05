"""The answer of a comparison, as verdict.json holds it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from msprobe_core.account import Doubt, Outcome
from msprobe_core.io.phrases import counted


class Cause(msgspec.Struct, kw_only=True):
    """A call that is to blame."""

    step: int = 0
    rank: int = 0
    phase: Literal["forward", "backward", "optimizer"]
    module: str
    """The dotted path in the target model; empty for the root."""
    record: str
    golden_record: str | None
    source: str
    """`file:line` in the target's code."""
    golden_source: str = ""
    input_error: float
    output_error: float
    other_shape: bool = False
    """Whether what comes out differs in shape, so that `output_error` is 1 by convention and was not measured."""
    method: str = ""
    """What the errors were measured from: `tensors`, `sketches`, `fingerprints` or `statistics`."""
    row: str = ""
    """The target's tensor in which the difference first shows."""
    golden_row: str = ""
    message: str
    rule: str = ""
    """The stable name of the rule that gave the reason."""
    evidence: dict[str, Any] = {}
    """The numbers behind the message."""
    confirmed: bool = False
    """Whether an experiment has shown the call to be wrong on the golden run's inputs."""


class Result(msgspec.Struct):
    """How far apart one kind of result is, and how far rounding explains."""

    error: float
    bound: float


class Change(msgspec.Struct):
    """The error of one result, such as one output or one weight's gradient."""

    result: str
    error: float


class Tolerance(msgspec.Struct):
    """What came of `max_error`."""

    max_error: float
    largest_change: Change | None
    was_needed: bool = False
    """Whether the runs differ by more than rounding, so that the verdict is clear only because of it."""
    accepted: list[Cause] = []


class Coverage(msgspec.Struct):
    """Counts of records."""

    paired: int = 0
    target_only: int = 0
    golden_only: int = 0


class Part(msgspec.Struct, kw_only=True):
    """The result for one step of one rank."""

    step: int
    rank: int
    verdict: Outcome = "inconclusive"
    differs: bool = False
    """Whether anything that was compared differs at all."""
    departs: bool = False
    """Whether a value is beyond its bound here, even if the cause lies in another step or rank."""
    coverage: Coverage = msgspec.field(default_factory=Coverage)
    largest_error: float = 0.0
    """Among the outputs of the outermost calls."""
    results: dict[str, Result] = {}
    target_only: list[str] = []
    golden_only: list[str] = []
    largest_change: Change | None = None
    unmeasured: str = ""
    """Why `largest_change` may not be the whole effect of a difference."""

    def note_change(self, change: Change) -> None:
        if self.largest_change is None or change.error > self.largest_change.error:
            self.largest_change = change


class RunLayout(msgspec.Struct, kw_only=True):
    """How one run is divided."""

    description: str
    ranks: list[int]
    """In the order in which they hold shards."""
    tensor_parallel: int
    expert_parallel: int
    context_parallel: int
    data_parallel: int
    pipeline_parallel: int
    batches: int
    """How many each replica of the model takes in a step."""


class Layout(msgspec.Struct, kw_only=True):
    description: str
    target: RunLayout
    golden: RunLayout


class TracedSteps(msgspec.Struct, kw_only=True):
    """The steps of two long runs that were compared, by the target's numbers."""

    first: int
    last: int
    golden_offset: int = 0
    """What to add for the golden run's number, where one run has resumed from the other."""
    clean_until: int
    """The last step before the first cause, or before the runs are too far apart to show one."""
    first_difference: int | None
    """The first step in which any bit differs."""
    scripts: tuple[str, str] | None = None
    """The names of the target's program and of the golden one."""


class Verdict(msgspec.Struct, kw_only=True):
    """Stages add causes, doubts and notes. Only `derive_outcomes` sets `verdict`, here and in the parts."""

    format: int = 1
    verdict: Outcome = "inconclusive"
    causes: list[Cause]
    """The likeliest first; empty unless the runs diverged."""
    doubts: list[Doubt] = []
    """What was not compared, or differs with no explanation."""
    coverage: Coverage
    methods: dict[str, int] = {}
    """How many pairs of tensors were measured in each way."""
    notes: list[str] = []
    """The doubts as sentences, and then what else the reader should know."""
    environment: dict[str, tuple[Any, Any]] = {}
    """What differs between the two environments: the target's value, then the golden one."""
    results: dict[str, Result] = {}
    """The largest in any step and rank, for those of `loss`, `outputs`, `gradients` and `update` that the runs have."""
    complete: bool | None = None
    """Whether golden values in place of the causes bring the results within rounding; None if that was not tried."""
    parts: list[Part] = []
    quantised: dict[str, str] = {}
    """The format that was inferred for each quantised layer, by its path."""
    layout: Layout | None = None
    """What was inferred of runs of different shape."""
    trace: TracedSteps | None = None
    """Only for two traces or two monitored runs. These have one part for each rank, at its last step."""
    tolerance: Tolerance | None = None
    """Only if `max_error` was given."""

    def part_of(self, cause: Cause) -> tuple[int, int]:
        """Its step and rank. Runs that were assembled have one part for each step, as rank 0."""
        return cause.step, 0 if self.layout else cause.rank

    def quantisation(self) -> str:
        """The formats in words, with what they cost; empty if no layer is quantised."""
        paths = defaultdict(list)
        for path, scheme in self.quantised.items():
            paths[scheme].append(path or "the model")
        commonest = sorted(paths.items(), key=lambda item: -len(item[1]))
        found = [f"{scheme}, in {own[0] if len(own) == 1 else counted(len(own), 'layer')}" for scheme, own in commonest]
        cost = self.results.get("outputs") or self.results.get("loss")
        if found and cost and not self.causes:
            found.append(f"that moves the {'outputs' if 'outputs' in self.results else 'loss'} by {cost.error:.1%}")
        return "; ".join(found)

    def doubt_sentences(self) -> list[str]:
        return located(((str(doubt), doubt.step, doubt.rank) for doubt in self.doubts), len(self.parts))

    def remarks(self) -> list[str]:
        """The notes that are no doubts."""
        return self.notes[len(self.doubt_sentences()) :]

    def keys(self) -> tuple[str, ...]:
        return self.__struct_fields__

    def __contains__(self, key: str) -> bool:
        return key in self.__struct_fields__

    def __getitem__(self, key: str) -> Any:
        """As in verdict.json."""
        if key not in self:
            raise KeyError(key)
        return msgspec.to_builtins(getattr(self, key))


def located(sentences: Iterable[tuple[str, int | None, int | None]], parts: int) -> list[str]:
    """Each sentence once, with its step and rank unless it holds in all `parts` or in none in particular."""
    places: dict[str, dict[str, None]] = defaultdict(dict)
    for sentence, step, rank in sentences:
        known = places[sentence]
        if step is not None:
            known[f"step {step}, rank {rank}"] = None
    found = []
    for sentence, where in places.items():
        if len(where) in (0, parts):
            found.append(sentence)
        elif len(where) == 1:
            found.append(f"{next(iter(where))}: {sentence}")
        else:
            found.append(f"{next(iter(where))} and {len(where) - 1} more: {sentence}")
    return found
