"""The graph that blame works on: each pair of values, its error, and the earlier pairs that it was computed from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from msprobe_core.compare.pair.estimate import Difference
from msprobe_core.dump.records import Call, Leaf

Phase = Literal["forward", "backward", "optimizer"]
Role = Literal["result", "passed", "weight", "state", "weight gradient"]
"""`result`: made by the call where it is seen. `passed`: made somewhere between recorded pairs of calls.
`weight`: a parameter or buffer as it was loaded. `state`: one that training may have changed."""


class Node:
    """A point of the dataflow. A bare node joins others where nothing could be compared."""

    __slots__ = ("background", "downstream", "inherited", "level", "lone", "op", "opaque", "upstream")

    def __init__(self, upstream: Sequence[Node], lone: Call | None = None, op: str = "", opaque: bool = False) -> None:
        self.upstream = upstream
        self.downstream: list[Node] = []
        self.lone = lone
        """The call without a partner that this node stands for."""
        self.op = op
        """That call's canonical op."""
        self.opaque = opaque
        """Whether it stands for code that was not recorded."""
        inherited = background = 0.0
        for node in upstream:
            node.downstream.append(self)
            if node.level > inherited:
                inherited = node.level
            if node.background > background:
                background = node.background
        self.inherited = inherited
        """The largest error among the values that it is computed from."""
        self.level: float = inherited
        """The error that it hands on."""
        self.background: float = background
        """The largest rounding error so far on the way here. One large value can hide it for a while."""


class Observation(Node):
    """A value of the target run beside the same value of the golden run, where the two are first seen together."""

    __slots__ = (
        "allowed",
        "call",
        "difference",
        "error",
        "excused",
        "golden",
        "of_weight",
        "phase",
        "role",
        "rounding",
        "scope",
        "subject",
        "target",
    )  # fmt: skip

    def __init__(
        self,
        upstream: Sequence[Node],
        target: Leaf | None,
        golden: Leaf | None,
        difference: Difference,
        call: Call,
        scope: Call | None,
        phase: Phase,
        role: Role,
    ) -> None:
        super().__init__(upstream)
        self.target, self.golden = target, golden
        """One is None for a gradient that a run lacks."""
        self.difference = difference
        self.error = difference.error
        self.call = call
        """The target's forward call at which it is seen."""
        self.scope = scope
        """The target's module whose code made the value; None outside every module."""
        self.phase = phase
        self.role = role
        self.subject: Leaf | None = None
        """For a gradient, the target's forward tensor that it belongs to."""
        self.of_weight = False
        """Whether it is the gradient of a parameter, or one call's share of that."""
        self.rounding = 0.0
        """The error that inherited error and rounding explain in a well-conditioned call."""
        self.allowed = 0.0
        """The same for this call, with its cancellation and its jumps."""
        self.excused = False
        """Whether it may differ by any amount: a broken tie, or uninitialised memory."""

    @property
    def leaf(self) -> Leaf:
        leaf = self.target or self.golden
        assert leaf is not None
        return leaf

    @property
    def has_grown(self) -> bool:
        """Whether the error is large enough for the call's conditioning to be worth working out."""
        return self.error > 2 * self.inherited

    @property
    def is_suspect(self) -> bool:
        return self.error > self.allowed and not self.excused

    def bridge(self) -> list[Node]:
        """The bare nodes between it and the nearest observations before it, nearest first."""
        nodes = [node for node in self.upstream if type(node) is Node]
        seen = set(nodes)
        for node in nodes:
            if len(nodes) > 200:
                break
            fresh = [up for up in node.upstream if type(up) is Node and up not in seen and not node.opaque]
            seen.update(fresh)
            nodes += fresh
        return nodes
