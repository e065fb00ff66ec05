"""The error of a function with jumps: rounding to integers, and the gradient of ReLU, abs or max.

A share e of the values lies within e of a jump, and each of those then differs wholly. That is an error of √e.
"""

import math
from collections.abc import Hashable

from msprobe_core.compare.graph.code import Code
from msprobe_core.compare.graph.nodes import Graph, Observation
from msprobe_core.compare.measure.patterns import in_proportion
from msprobe_core.compare.pair.run import INPUTS, content_of
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict.gradients import incoming_norm
from msprobe_core.compare.predict.rounding import jump_bound
from msprobe_core.dump.records import Call
from msprobe_core.ops.traits import Trait


class Jumps:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._children = graph, graph.pairing.target.children
        self._handed_on: dict[Call, set[Hashable]] = {}

    def term(self, value: Observation, code: Code) -> float:
        perturbation, size = max(value.inherited, value.drift), value.leaf.size or 1
        if value.phase != "backward":
            return jump_bound(perturbation, size, 2 / math.sqrt(size)) if self._both_step(value, code) else 0.0
        if code.traits & Trait.NONSMOOTH:
            return self._of_gradient(value, perturbation, size)
        if code.is_unseen and not self._is_handed_on(value):
            return min(self._of_gradient(value, perturbation, size), c.UNSEEN_JUMPS)
        return 0.0

    def _both_step(self, value: Observation, code: Code) -> bool:
        """Rounding to integers that only one run does is a fault, and no excuse."""
        stepping = {side for side, call in code.calls if side.traits(call) & Trait.STEPPED}
        return len(stepping) == 2 or (bool(stepping) and value.role != "passed")

    def _of_gradient(self, gradient: Observation, perturbation: float, size: int) -> float:
        assert gradient.target is not None and gradient.golden is not None
        scaled = (gradient.target, 1.0), (gradient.golden, self._graph.loss_scale)
        norm = max(leaf.norm * scale for leaf, scale in scaled) or 1.0
        largest = max(abs(extreme or 0.0) * scale for leaf, scale in scaled for extreme in leaf.statistics[:2])
        if gradient.role == "output" and gradient.call.kind == "api":
            # The elements at a jump carry the incoming gradient, which may be larger than what is sent back.
            perturbation *= max(1.0, incoming_norm(gradient.call) / norm) ** 2
        rows = gradient.difference.rows
        if rows and rows.typical > jump_bound(perturbation, size, 0.0):  # one element cannot spoil most rows
            largest = 0.0
        return jump_bound(perturbation, size, 2 * largest / norm)

    def _is_handed_on(self, gradient: Observation) -> bool:
        """Whether its forward value goes on as it is, into a layer or out of its module, and so meets no jump."""
        subject, module = gradient.subject, gradient.scope
        if subject is None or gradient.role != "passed" or module is None:
            return False
        if module not in self._handed_on:
            taken = (leaf for call in self._children.get(module, ()) for leaf in call.tensors(*INPUTS))
            self._handed_on[module] = set(map(content_of, (*taken, *module.tensors("output"))))
        return content_of(subject) in self._handed_on[module]

    def is_likely(self, gradient: Observation, code: Code) -> bool:
        """Whether anything but the error itself speaks for a jump, or for a cancellation, in the code that made it."""
        is_known = bool(code.traits & (Trait.NONSMOOTH | Trait.STEPPED))
        return is_known or self._shows_relu(gradient) or self._shows_cancellation(gradient)

    def _shows_relu(self, gradient: Observation) -> bool:
        """Whether the code around it hands on a tensor whose elements end at 0. A router's weights are all larger."""
        module = gradient.call if gradient.role == "output" and gradient.call.kind == "module" else gradient.scope
        made = [leaf for call in self._children.get(module, ()) for leaf in call.tensors(*INPUTS)]
        made += module.tensors("output") if module else ()
        near = max(gradient.inherited, gradient.drift)
        floats = (leaf for leaf in made if leaf.is_float and leaf.size > 1)
        return any(0 <= (leaf.statistics[1] or 0.0) <= near * leaf.peak for leaf in floats)

    def _shows_cancellation(self, gradient: Observation) -> bool:
        """Whether its error is its forward value's, blown up, as where a loss subtracts nearly equal values."""
        value = self._graph.at.get(gradient.subject) if gradient.subject else None
        if not (value and value.target and value.golden and gradient.target and gradient.golden):
            return False
        return in_proportion((gradient.target, gradient.golden), (value.target, value.golden), self._graph.loss_scale)
