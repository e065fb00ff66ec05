"""What a rule is given, and what it answers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial, update_wrapper
from typing import Any, NamedTuple, TypeVar

from msprobe_core.account import Doubt
from msprobe_core.compare.comparators import Objection
from msprobe_core.compare.graph.nodes import Graph, Observation
from msprobe_core.compare.locate.site import Site, unpaired_calls
from msprobe_core.dump.records import Call
from msprobe_core.quantisation.faults import Fault

Subject = TypeVar("Subject")
Answer = TypeVar("Answer")


class Reason(NamedTuple):
    message: str
    evidence: Mapping[str, Any] = {}
    site: Site | None = None
    """Where the rule has found a better place than the search did."""
    rule: str = ""


@dataclass(frozen=True)
class Case:
    """One blamed value."""

    graph: Graph
    value: Observation
    site: Site
    objections: Mapping[Call, list[Objection]]
    noise: float
    """The error that the value would have had without the fault."""
    quantiser_fault: Fault | None = None

    @cached_property
    def unpaired(self) -> tuple[list[Call], list[Call]]:
        return unpaired_calls(self.graph.pairing, self.value) if self.value.role == "passed" else ([], [])

    @property
    def scale(self) -> float:
        """The loss scale that the target's tensor carries."""
        return self.graph.loss_scale if self.value.phase == "backward" and self.value.role != "recomputed" else 1.0

    @property
    def what(self) -> str:
        """The value in words."""
        value = self.value
        leaf = value.subject or value.leaf
        has_name = leaf.section != "output" and leaf.label not in (leaf.path, "input")
        name = leaf.label if has_name else "the output" if leaf.section == "output" else "the input"
        if value.call.kind == "debug":
            name = value.leaf.row
        elif value.phase == "forward" and value.role == "passed" and value.scope is not value.call:
            name = "the value"
        return f"the gradient of {name}" if value.phase == "backward" else name


def first_reason(rules: Iterable[Callable[[Subject], Reason | None]], subject: Subject) -> Reason | None:
    return next((reason._replace(rule=rule.__name__) for rule in rules if (reason := rule(subject))), None)


def guarded(
    rules: Iterable[Callable[[Subject], Answer | None]], doubts: list[Doubt]
) -> list[Callable[[Subject], Answer | None]]:
    """The same rules, but one that raises adds to `doubts`. The cause stands, and the next rule may explain it."""

    def attempt(rule: Callable[[Subject], Answer | None], subject: Subject) -> Answer | None:
        try:
            return rule(subject)
        except Exception as error:
            message = f"the rule {rule.__name__} failed ({error!r:.200}), so a better reason may be missing"
            doubts.append(Doubt("rule_failed", message, "please report this"))
            return None

    return [update_wrapper(partial(attempt, rule), rule) for rule in rules]


def named(call: Call) -> str:
    return call.op.rpartition(".")[2].strip("_") if call.kind == "api" else call.module or call.op
